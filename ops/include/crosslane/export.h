#pragma once

// The library hides every symbol that is not marked with this.
#define CROSSLANE_API __attribute__((visibility("default")))

#pragma once

#include <crosslane/dependency.h>
#include <crosslane/input_buffer.h>
#include <crosslane/lane.h>
#include <crosslane/map.h>
#include <crosslane/portal.h>
#include <crosslane/transfer.h>

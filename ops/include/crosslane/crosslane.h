#pragma once

#include <crosslane/checkpoint.h>
#include <crosslane/dependency.h>
#include <crosslane/input_buffer.h>
#include <crosslane/lane.h>
#include <crosslane/map.h>
#include <crosslane/optimizer.h>
#include <crosslane/packed_variable.h>
#include <crosslane/pipeline.h>
#include <crosslane/portal.h>
#include <crosslane/transfer.h>

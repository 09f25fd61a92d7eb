// All of hostline's C++ API.
//
// Devices, streams, buffers, views, tasks, semaphores and command buffers are shared handles: a
// copy names the same object, any thread may use it, and they may be destroyed in any order,
// because queued work keeps alive all that it needs. Times are seconds; sizes, strides and offsets
// are bytes.
#pragma once

#include "hostline/bench.hpp"
#include "hostline/buffer.hpp"
#include "hostline/call.hpp"
#include "hostline/copy.hpp"
#include "hostline/device.hpp"
#include "hostline/dtype.hpp"
#include "hostline/error.hpp"
#include "hostline/queue.hpp"
#include "hostline/timeline.hpp"
#include "hostline/trace.hpp"
#include "hostline/view.hpp"

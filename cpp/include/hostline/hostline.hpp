// All of hostline's C++ API.
//
// Devices, streams, buffers, views, tasks, semaphores and command buffers are shared handles. A
// copy of a handle names the same object, and any thread may use it. You may destroy handles in any
// order, because queued work keeps alive all that it needs.
//
// Times are seconds. Sizes, strides and offsets are bytes.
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
#include "hostline/version.hpp"
#include "hostline/view.hpp"

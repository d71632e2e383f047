#ifndef SHARDLINE_AIO_FAKE_CUFILE_H_
#define SHARDLINE_AIO_FAKE_CUFILE_H_

#include "aio/cufile_api.h"

namespace shardline {

// cuFile over the FakeGpu whose context is current, which counts and fails its calls and notes
// their misuse. An injected error below 5000 is an errno. Transfers come up short at 12 KiB. The
// functions have their real names, so a shared library of them can stand in for cuFile.
CuFileApi FakeCuFileApi();

}  // namespace shardline

#endif  // SHARDLINE_AIO_FAKE_CUFILE_H_

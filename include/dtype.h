/* Storage types. F64 is only ever read. */
#ifndef FASTADAFACTOR_DTYPE_H
#define FASTADAFACTOR_DTYPE_H

enum { UNSUPPORTED = -1, F32, F16, BF16, F64 };

static inline int item_size(int dtype) { return dtype == F32 ? 4 : dtype == F64 ? 8 : 2; }

#endif

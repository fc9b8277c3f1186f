// SPDX-License-Identifier: GPL-2.0
/* In C because Rust's declare_trace! sees only the kernel's own tracepoints. */

#define CREATE_TRACE_POINTS
#include "tracepoints.h"

void o2ib_trace_conn(const struct o2ib_trace_id *id, const char *word, size_t len)
{
	trace_ko2iblnd_conn(id, word, len);
}

void o2ib_trace_message(const struct o2ib_trace_id *id, bool sent, u8 type, u8 credits, u32 size)
{
	trace_ko2iblnd_message(id, sent, type, credits, size);
}

void o2ib_trace_credit_stall(const struct o2ib_trace_id *id, const char *word, size_t len, u64 ns)
{
	trace_ko2iblnd_credit_stall(id, word, len, ns);
}

void o2ib_trace_timeout(const struct o2ib_trace_id *id, const char *word, size_t len, u64 ns)
{
	trace_ko2iblnd_timeout(id, word, len, ns);
}

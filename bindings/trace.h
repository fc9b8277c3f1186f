/* SPDX-License-Identifier: GPL-2.0 */
/* Calls into the tracepoints of tracepoints.h. A word need not end in a NUL. */
#ifndef O2IB_TRACE_H
#define O2IB_TRACE_H

#include <linux/types.h>

struct o2ib_trace_id {
	u64 local;
	u64 peer;
	u64 conn;
};

void o2ib_trace_conn(const struct o2ib_trace_id *id, const char *word, size_t len);
void o2ib_trace_message(const struct o2ib_trace_id *id, bool sent, u8 type, u8 credits, u32 size);
void o2ib_trace_credit_stall(const struct o2ib_trace_id *id, const char *word, size_t len, u64 ns);
void o2ib_trace_timeout(const struct o2ib_trace_id *id, const char *word, size_t len, u64 ns);

#endif /* O2IB_TRACE_H */

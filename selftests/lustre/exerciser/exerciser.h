/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Test fixture: an LNet user that checks every byte of its PUTs and GETs, and
 * carries on after errors.
 *
 * All nodes hold the same pattern, and every transfer is a stretch of it. A PUT
 * names the stretch in its header data, a GET in its match bits and offset.
 */
#ifndef EXERCISER_H
#define EXERCISER_H

#define DEBUG_SUBSYSTEM S_LNET

#include <linux/module.h>
#include <linux/vmalloc.h>
#include <linux/workqueue.h>

#if __has_include("linux/lnet/lib-lnet.h")
#include <linux/lnet/lib-lnet.h>
#else
#include <lnet/lib-lnet.h>
#endif

#define PUT_PORTAL	61
/* The most operations in flight, and the most posted buffers. */
#define MAX_DEPTH	256
/* Overlapping MiBs of the pattern, so that whole ones differ too. */
#define WINDOWS		16
#define WINDOW_STEP	(64 << 10)
#define PATTERN_BYTES	(LNET_MTU + WINDOWS * WINDOW_STEP)

/* Pages that are adjacent in virtual memory only, like those of the page cache. */
struct buffer {
	u8 *bytes;
	struct page **pages;
	unsigned int count;
};

/* A memory descriptor, and what its events have said. */
struct descriptor {
	struct lnet_handle_md handle;
	struct completion ended;	/* by the first error, or the unlink */
	struct completion unlinked;
	int status;
	bool answered;			/* by a PUT, an ACK or a REPLY */
	unsigned int length;		/* in that answer */
	u64 header;
};

extern struct buffer pattern;
extern struct workqueue_struct *workers;
extern unsigned int get_portal;

int buffer_alloc(struct buffer *buffer, unsigned int length);
void buffer_free(struct buffer *buffer);
int pattern_alloc(void);
int sink_alloc(struct buffer *sink, unsigned int length);
void sink_erase(struct buffer *sink, unsigned int length);
unsigned int sink_wrong(const struct buffer *sink, unsigned int length, unsigned int from,
			unsigned int received);
struct lnet_md describe(struct descriptor *descriptor, void *start, unsigned int length,
			int threshold, unsigned int options);

int target_start(void);
void target_stop(void);
void initiator_stop(void);

#endif /* EXERCISER_H */

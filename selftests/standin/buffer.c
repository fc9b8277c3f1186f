// SPDX-License-Identifier: GPL-2.0
/* Buffers of any page layout, with a known pattern inside and guard bytes around. */
#include <linux/mm.h>
#include <linux/slab.h>

#include "standin.h"

#define PERIOD		251
#define GUARD		0xff	/* never part of the pattern */
#define HOLE		17
#define HUGE_MARGIN	(SZ_4M / PAGE_SIZE)

struct standin_buffer {
	struct list_head link;
	u64 shape;
	u32 len;
	bool sink;
	u32 margin;		/* guard entries at each end of @vec */
	u32 fragments;
	u32 npages;		/* the last one is all guard */
	struct page **pages;
	struct page **placeholders;	/* what @vec names instead, for GPU memory */
	struct bio_vec *vec;
};

/* Steps through a layout. @pos counts from the start of the first page. */
struct cursor {
	size_t pos;
	u32 done;
	u32 len;
};

static u8 pattern[PERIOD + PAGE_SIZE];
static LIST_HEAD(kept);
static DEFINE_MUTEX(kept_mutex);

static bool next_fragment(const struct standin_buffer *b, struct cursor *c)
{
	u32 most = FIELD_GET(SHAPE_FRAGMENT, b->shape) ?: PAGE_SIZE;

	if (c->len)
		c->pos += c->len + (b->shape & SHAPE_HOLES ? HOLE : 0);
	else
		c->pos = FIELD_GET(SHAPE_OFFSET, b->shape);
	c->done += c->len;
	c->len = min3(most, b->len - c->done, (u32)(PAGE_SIZE - offset_in_page(c->pos)));
	return c->len;
}

static u8 *address(const struct standin_buffer *b, size_t pos)
{
	return page_address(b->pages[pos >> PAGE_SHIFT]) + offset_in_page(pos);
}

static const u8 *expected(const struct standin_buffer *b, u32 index)
{
	return pattern + (u32)(FIELD_GET(SHAPE_SEED, b->shape) + index) % PERIOD;
}

static void fill_with_guard(struct standin_buffer *b)
{
	for (u32 i = 0; i < b->npages; i++)
		memset64(page_address(b->pages[i]), U64_MAX, PAGE_SIZE / sizeof(u64));
}

static bool is_guard(const struct standin_buffer *b, size_t from, size_t to)
{
	while (from < to) {
		size_t n = min(to - from, PAGE_SIZE - offset_in_page(from));

		if (memchr_inv(address(b, from), GUARD, n))
			return false;
		from += n;
	}
	return true;
}

static void buffer_free(struct standin_buffer *b)
{
	for (u32 i = 0; b->pages && i < b->npages && b->pages[i]; i++)
		put_page(b->pages[i]);
	for (u32 i = 0; b->placeholders && i < b->npages && b->placeholders[i]; i++) {
		set_page_private(b->placeholders[i], 0);
		put_page(b->placeholders[i]);
	}
	kvfree(b->placeholders);
	kvfree(b->pages);
	kvfree(b->vec);
	kfree(b);
}

static bool allocate_pages(struct standin_buffer *b)
{
	bool unchecked = b->shape & SHAPE_UNCHECKED;

	for (u32 i = 0; i < b->npages; i++) {
		if (unchecked && i) {
			b->pages[i] = b->pages[0];
			get_page(b->pages[0]);
			continue;
		}
		b->pages[i] = alloc_page(STANDIN_GFP | (unchecked ? __GFP_ZERO : 0));
		if (!b->pages[i])
			return false;
	}
	if (!unchecked)
		fill_with_guard(b);
	return true;
}

/* As with nvidia-fs, a copy by the CPU succeeds and reaches nothing. */
static bool allocate_placeholders(struct standin_buffer *b)
{
	if (!(b->shape & SHAPE_GPU) || !standin_gpu_present())
		return true;
	b->placeholders = kvcalloc(b->npages, sizeof(*b->pages), GFP_KERNEL | __GFP_MEMALLOC);
	if (!b->placeholders)
		return false;
	for (u32 i = 0; i < b->npages; i++) {
		b->placeholders[i] = alloc_page(STANDIN_GFP | __GFP_ZERO);
		if (!b->placeholders[i])
			return false;
		set_page_private(b->placeholders[i], (unsigned long)b->pages[i]);
	}
	return true;
}

struct page *standin_gpu_page(struct page *placeholder)
{
	return (struct page *)page_private(placeholder);
}

static void describe(struct standin_buffer *b)
{
	struct page **named = b->placeholders ?: b->pages;
	struct bio_vec *v = b->vec + b->margin;
	struct cursor c = {};

	for (; next_fragment(b, &c); v++) {
		bvec_set_page(v, named[c.pos >> PAGE_SHIFT], c.len, offset_in_page(c.pos));
		if (!b->sink && !(b->shape & SHAPE_UNCHECKED))
			memcpy(address(b, c.pos), expected(b, c.done), c.len);
	}
	if (!b->margin)
		return;

	/* The range starts and ends inside an entry. */
	v[-1].bv_len = PAGE_SIZE - v[-1].bv_offset;
	b->vec[b->margin].bv_len += b->vec[b->margin].bv_offset;
	b->vec[b->margin].bv_offset = 0;
	for (u32 i = 0; i < b->margin; i++) {
		bvec_set_page(&b->vec[i], named[b->npages - 1], PAGE_SIZE, 0);
		v[i] = b->vec[i];
	}
}

struct standin_buffer *standin_buffer_new(u64 shape, u32 len, bool sink)
{
	struct standin_buffer *b = kzalloc(sizeof(*b), STANDIN_GFP);
	struct cursor c = {};
	size_t end = 0;

	if (!b)
		return NULL;
	b->shape = shape;
	b->len = len;
	b->sink = sink;
	if (!len)
		return b;

	for (; next_fragment(b, &c); b->fragments++)
		end = c.pos + c.len;
	b->margin = shape & SHAPE_HUGE ? HUGE_MARGIN : 0;
	b->npages = DIV_ROUND_UP(end, PAGE_SIZE) + !!b->margin;
	b->pages = kvcalloc(b->npages, sizeof(*b->pages), GFP_KERNEL | __GFP_MEMALLOC);
	b->vec = kvmalloc_array(b->fragments + 2 * b->margin, sizeof(*b->vec),
				GFP_KERNEL | __GFP_MEMALLOC);
	if (!b->pages || !b->vec || !allocate_pages(b) || !allocate_placeholders(b)) {
		buffer_free(b);
		return NULL;
	}
	describe(b);
	return b;
}

/* The first @len bytes of @b, which may be NULL. */
struct o2ib_buf standin_buffer_view(const struct standin_buffer *b, u32 len)
{
	if (!b)
		return (struct o2ib_buf){};
	return (struct o2ib_buf){
		.vec = b->vec,
		.count = b->fragments + 2 * b->margin,
		.offset = b->margin ? SZ_4M + FIELD_GET(SHAPE_OFFSET, b->shape) : 0,
		.len = len,
		.gpu = b->shape & SHAPE_GPU,
		.sink = b->sink,
	};
}

static bool verify(const struct standin_buffer *b, bool delivered, u32 len)
{
	bool intact = true, guarded = true;
	struct cursor c = {};
	size_t end = 0;

	while (next_fragment(b, &c)) {
		u32 n = len > c.done ? min(c.len, len - c.done) : 0;

		guarded &= is_guard(b, end, c.pos);
		end = c.pos + c.len;
		if (delivered)
			intact &= !memcmp(address(b, c.pos), expected(b, c.done), n) &&
				  is_guard(b, c.pos + n, end);
	}
	guarded &= is_guard(b, end, (size_t)b->npages << PAGE_SHIFT);
	WARN(!guarded, "standin: bytes outside a buffer changed (shape %#llx, %u bytes)\n",
	     b->shape, b->len);
	return intact;
}

/*
 * Disposes of @b. Returns false if it is a sink that was @delivered and does
 * not hold exactly @len bytes of the pattern.
 */
bool standin_buffer_finish(struct standin_buffer *b, bool delivered, u32 len)
{
	bool intact = true;

	if (b->shape & SHAPE_UNCHECKED) {
		buffer_free(b);
		return true;
	}
	if (b->sink)
		intact = verify(b, delivered, len);
	else
		WARN(!verify(b, true, b->len), "standin: a source buffer changed\n");
	if (!intact) {
		pr_err_ratelimited("standin: wrong data in %u of %u bytes, shape %#llx\n",
				   len, b->len, b->shape);
		standin_count(COUNT_CORRUPT, 1);
	}
	if (b->shape & SHAPE_KEEP) {
		fill_with_guard(b);
		guard(mutex)(&kept_mutex);
		list_add_tail(&b->link, &kept);
	} else {
		buffer_free(b);
	}
	return intact;
}

static void free_kept(void)
{
	struct standin_buffer *b, *next;

	list_for_each_entry_safe(b, next, &kept, link)
		buffer_free(b);
	INIT_LIST_HEAD(&kept);
}

int standin_cmd_kept(struct standin_cmd *cmd)
{
	bool forget = standin_arg_int(cmd, "free", 0);
	u32 buffers = 0, changed = 0;
	struct standin_buffer *b;

	if (standin_args_bad(cmd))
		return -EINVAL;
	guard(mutex)(&kept_mutex);
	list_for_each_entry(b, &kept, link) {
		buffers++;
		changed += !is_guard(b, 0, (size_t)b->npages << PAGE_SHIFT);
	}
	if (forget)
		free_kept();
	seq_buf_printf(&cmd->out, "{\"buffers\":%u,\"changed\":%u}", buffers, changed);
	return 0;
}

void standin_buffer_init(void)
{
	for (size_t i = 0; i < sizeof(pattern); i++)
		pattern[i] = i % PERIOD;
}

void standin_buffer_exit(void)
{
	free_kept();
}

// SPDX-License-Identifier: GPL-2.0
/*
 * Memory regions that hold DMA addresses, and every access that the adapter
 * makes through one.
 *
 * Soft-RoCE allocates the regions, so we use the room that it has for a page
 * list: an entry's page pointer holds a DMA address, and its offset a length.
 * A region that allows gaps has no page mask.
 */
#include "strict.h"

static struct ib_mr *alloc_mr(struct ib_pd *pd, enum ib_mr_type type, u32 entries)
{
	bool gaps = type == IB_MR_TYPE_SG_GAPS && strict_profile->gaps;
	int err = strict_enter(pd->device, VERB_ALLOC_MR);
	struct ib_mr *mr;

	if (err)
		return ERR_PTR(err);
	mr = strict_rxe.alloc_mr(pd, gaps ? IB_MR_TYPE_MEM_REG : type, entries);
	if (IS_ERR(mr))
		return mr;
	if (gaps)
		to_rmr(mr)->page_mask = 0;
	atomic_inc(&to_adapter(pd->device)->regions);
	return mr;
}

static int dereg_mr(struct ib_mr *mr, struct ib_udata *udata)
{
	struct ib_device *device = mr->device;
	int err;

	if (mr->type == IB_MR_TYPE_DMA || mr->type == IB_MR_TYPE_USER)
		return strict_rxe.dereg_mr(mr, udata);
	err = strict_enter(device, VERB_DEREG_MR) ?: strict_rxe.dereg_mr(mr, udata);
	if (!err)
		atomic_dec(&to_adapter(device)->regions);
	return err;
}

/* Ends the regions of a domain that the consumer has tried to destroy, and has given up on. */
void strict_regions_drop(struct ib_pd *pd)
{
	struct strict_adapter *adapter = to_adapter(pd->device);
	struct rxe_pool_elem *elem;
	unsigned long index;

	xa_for_each(&adapter->rxe.mr_pool.xa, index, elem) {
		struct rxe_mr *mr = rxe_pool_get_index(&adapter->rxe.mr_pool, index);
		bool given_up;

		if (!mr)
			continue;
		/* The core stops tracking a region at the first try. */
		given_up = mr->ibmr.pd == pd && mr->ibmr.type != IB_MR_TYPE_DMA &&
			   !mr->ibmr.res.valid;
		rxe_put(mr);
		if (given_up && !strict_rxe.dereg_mr(&mr->ibmr, NULL)) {
			atomic_dec(&adapter->regions);
			atomic_dec(&pd->usecnt);
		}
	}
}

static int add_entry(struct rxe_mr *mr, u64 address, u32 length)
{
	if (mr->nbuf == mr->num_buf)
		return -ENOMEM;
	mr->page_info[mr->nbuf++] = (struct rxe_mr_page){ (struct page *)address, length };
	return 0;
}

static int add_page(struct ib_mr *mr, u64 address)
{
	return add_entry(to_rmr(mr), address, mr->page_size);
}

static int add_with_gaps(struct rxe_mr *mr, struct scatterlist *list, int count, u32 skip)
{
	struct scatterlist *sg;
	int i;

	mr->ibmr.iova = sg_dma_address(list) + skip;
	mr->ibmr.length = 0;
	for_each_sg(list, sg, count, i) {
		if (add_entry(mr, sg_dma_address(sg) + skip, sg_dma_len(sg) - skip))
			break;
		mr->ibmr.length += sg_dma_len(sg) - skip;
		skip = 0;
	}
	return i;
}

static int map_mr_sg(struct ib_mr *ibmr, struct scatterlist *list, int count, unsigned int *skip)
{
	int err = strict_enter(ibmr->device, VERB_MAP_MR_SG);
	struct rxe_mr *mr = to_rmr(ibmr);

	if (err)
		return err;
	if (!strict_profile->dma)
		return strict_rxe.map_mr_sg(ibmr, list, count, skip);
	/* Soft-RoCE checks ranges and invalidates only for this type. */
	ibmr->type = IB_MR_TYPE_MEM_REG;
	mr->nbuf = 0;
	strict_dma_expose(sg_dma_address(list), mr->elem.index);
	if (mr->page_mask)
		return ib_sg_to_pages(ibmr, list, count, skip, add_page);
	strict_count(ibmr->device, COUNT_GAP_MAPS);
	return add_with_gaps(mr, list, count, skip ? xchg(skip, 0) : 0);
}

void strict_regions_ops(struct ib_device_ops *ops)
{
	ops->alloc_mr = alloc_mr;
	ops->dereg_mr = dereg_mr;
	ops->map_mr_sg = map_mr_sg;
}

static int access_entries(struct rxe_mr *mr, u64 iova, void *data, u32 length, bool write)
{
	struct strict_adapter *adapter = to_adapter(mr->ibmr.device);
	u64 offset = iova - mr->ibmr.iova;
	u32 index = 0;
	int err = 0;

	if (mr->page_mask) {
		offset += mr->ibmr.iova % mr->ibmr.page_size;
		index = offset / mr->ibmr.page_size;
		offset %= mr->ibmr.page_size;
	}
	for (; length && !err; index++) {
		struct rxe_mr_page *entry = &mr->page_info[index];
		u32 bytes;

		if (index >= mr->nbuf)
			return -EFAULT;
		if (offset >= entry->offset) {
			offset -= entry->offset;
			continue;
		}
		bytes = min_t(u64, length, entry->offset - offset);
		err = strict_dma_access(adapter, (u64)entry->page + offset, data, bytes, write);
		data += bytes;
		length -= bytes;
		offset = 0;
	}
	return err;
}

/* Replaces soft-RoCE's own; see weak_mr.c. */
int rxe_mr_copy(struct rxe_mr *mr, u64 iova, void *data, unsigned int length,
		enum rxe_mr_copy_dir dir)
{
	bool write = dir == RXE_TO_MR_OBJ;

	if (!length || !mr || !strict_profile->dma || mr->ibmr.type == IB_MR_TYPE_USER)
		return strict_mr_copy_by_cpu(mr, iova, data, length, dir);
	if (mr->ibmr.type == IB_MR_TYPE_DMA)
		return strict_dma_access(to_adapter(mr->ibmr.device), iova, data, length, write);
	return mr_check_range(mr, iova, length) ?: access_entries(mr, iova, data, length, write);
}

/* The mapping at @address is ending. Warns if a peer could still write to it through @region. */
void strict_region_check_dead(struct strict_adapter *adapter, u32 region, u64 address)
{
	struct rxe_mr *mr = rxe_pool_get_index(&adapter->rxe.mr_pool, region);

	if (!mr)
		return;
	if (mr->state == RXE_MR_STATE_VALID && mr->access & IB_ACCESS_REMOTE_WRITE &&
	    strict_dma_same_mapping(mr->ibmr.iova, address) &&
	    strict_running(adapter, mr->ibmr.pd))
		strict_warn("pages unmapped while key %#x is live", mr->rkey);
	rxe_put(mr);
}

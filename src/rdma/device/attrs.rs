// SPDX-License-Identifier: GPL-2.0

//! The attributes of an RDMA device, read once when it is added.

use crate::base::adapter::AdapterDriver;
use crate::base::queues::AdapterLimits;
use crate::bindings as c;
use crate::os::alloc::NumaNode;

/// The fixed attributes of an adapter.
#[derive(Clone, Copy)]
pub(crate) struct DeviceAttrs {
    pub(crate) limits: AdapterLimits,
    pub(crate) max_srq_wr: u32,
    pub(crate) max_srq_sge: u32,
    /// The most RDMA reads outstanding on a queue pair in either direction, and the most scatter
    /// entries of each.
    pub(crate) max_reads: u32,
    pub(crate) max_read_sge: u32,
    pub(crate) max_region_pages: u32,
    pub(crate) ports: u32,
    pub(crate) vectors: u32,
    pub(crate) node: NumaNode,
    pub(crate) fast_registration: bool,
    pub(crate) gaps: bool,
    pub(crate) iwarp: bool,
    pub(crate) driver: AdapterDriver,
    pub(in crate::rdma) soft_iwarp: bool,
}

impl DeviceAttrs {
    pub(in crate::rdma) fn is_soft_roce(&self) -> bool {
        self.driver == AdapterDriver::SoftRoce
    }
}

fn driver(id: c::rdma_driver_id) -> AdapterDriver {
    match id {
        c::RDMA_DRIVER_MLX4 => AdapterDriver::Mlx4,
        c::RDMA_DRIVER_MLX5 => AdapterDriver::Mlx5,
        c::RDMA_DRIVER_HFI1 => AdapterDriver::Hfi1,
        // irdma has taken over this number, which older headers know only by this name.
        c::RDMA_DRIVER_I40IW => AdapterDriver::Irdma,
        c::RDMA_DRIVER_BNXT_RE => AdapterDriver::Bnxt,
        c::RDMA_DRIVER_QEDR => AdapterDriver::Qedr,
        c::RDMA_DRIVER_RXE => AdapterDriver::SoftRoce,
        _ => AdapterDriver::Other,
    }
}

/// # Safety
///
/// `raw` is a live device.
pub(super) unsafe fn attrs(raw: *mut c::ib_device) -> DeviceAttrs {
    let size = |value: i32| value.max(0) as u32;
    // SAFETY: The caller guarantees that `raw` is live. These calls only read it, and its node is
    // the kernel's own number.
    unsafe {
        let driver = driver(c::o2ib_ib_driver_id(raw));
        let soft_iwarp = c::o2ib_ib_is_iwarp(raw) && c::o2ib_ib_dma_device(raw).is_null();
        DeviceAttrs {
            limits: AdapterLimits {
                max_wr: size(c::o2ib_ib_max_qp_wr(raw)),
                max_cqe: size(c::o2ib_ib_max_cqe(raw)),
                max_sge: size(c::o2ib_ib_max_send_sge(raw)),
                software: soft_iwarp || driver == AdapterDriver::SoftRoce,
            },
            max_srq_wr: size(c::o2ib_ib_max_srq_wr(raw)),
            max_srq_sge: size(c::o2ib_ib_max_srq_sge(raw)),
            max_reads: size(
                c::o2ib_ib_max_qp_rd_atom(raw).min(c::o2ib_ib_max_qp_init_rd_atom(raw)),
            ),
            max_read_sge: size(c::o2ib_ib_max_sge_rd(raw)),
            max_region_pages: c::o2ib_ib_max_reg_pages(raw),
            ports: c::o2ib_ib_ports(raw),
            vectors: size(c::o2ib_ib_vectors(raw)),
            node: NumaNode::new(c::o2ib_ib_node(raw)),
            fast_registration: c::o2ib_ib_has_fast_reg(raw),
            gaps: c::o2ib_ib_has_gaps(raw),
            iwarp: c::o2ib_ib_is_iwarp(raw),
            driver,
            soft_iwarp,
        }
    }
}

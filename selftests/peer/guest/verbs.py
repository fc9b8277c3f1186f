# SPDX-License-Identifier: GPL-2.0
"""The part of librdmacm and libibverbs that the peer uses, through ctypes.

pyverbs gives neither a CM event's status and id nor a descriptor to wait on.
The layouts are rdma-core's stable ABI; a structure that only the library
allocates is declared up to the last member read here.
"""

import ctypes
import os
import socket
import struct
from ctypes import c_int, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p

PS_TCP = 0x106
QPT_RC = 2
QPS_INIT, QPS_RTR, QPS_RTS, QPS_ERR = 1, 2, 3, 6
QP_STATE = 1
WR_RDMA_WRITE, WR_SEND, WR_RDMA_READ, WR_BIND_MW, WR_SEND_WITH_INV = 0, 2, 4, 8, 9
SEND_SIGNALED = 2
ACCESS_LOCAL_WRITE, ACCESS_REMOTE, ACCESS_MW_BIND = 1, 2 | 4, 16
MW_TYPE_2 = 2
WC_WITH_INV = 8 | 4
"""The library's flag, and the kernel's, which soft-RoCE passes on untranslated."""

_cm = ctypes.CDLL("librdmacm.so.1", use_errno=True)
_ib = ctypes.CDLL("libibverbs.so.1", use_errno=True)


class Channel(ctypes.Structure):
    """struct rdma_event_channel"""

    _fields_ = (("fd", c_int),)


class CompChannel(ctypes.Structure):
    _fields_ = (("context", c_void_p), ("fd", c_int))


class CmId(ctypes.Structure):
    _fields_ = (("verbs", c_void_p),)


class ConnParam(ctypes.Structure):
    _fields_ = (
        ("private_data", ctypes.POINTER(ctypes.c_char)),
        ("private_data_len", c_uint8),
        ("responder_resources", c_uint8),
        ("initiator_depth", c_uint8),
        ("flow_control", c_uint8),
        ("retry_count", c_uint8),
        ("rnr_retry_count", c_uint8),
        ("srq", c_uint8),
        ("qp_num", c_uint32),
    )


class CmEvent(ctypes.Structure):
    _fields_ = (
        ("id", c_void_p),
        ("listen_id", c_void_p),
        ("event", c_int),
        ("status", c_int),
        ("conn", ConnParam),
    )


class Context(ctypes.Structure):
    """The data-path verbs are inline functions that call through this table."""

    _fields_ = (
        ("device", c_void_p),
        ("_ops_0", c_void_p * 7),
        ("alloc_mw", ctypes.CFUNCTYPE(c_void_p, c_void_p, c_int, use_errno=True)),
        ("_ops_8", c_void_p),
        ("dealloc_mw", ctypes.CFUNCTYPE(c_int, c_void_p)),
        ("_ops_10", c_void_p),
        ("poll_cq", ctypes.CFUNCTYPE(c_int, c_void_p, c_int, c_void_p)),
        ("req_notify_cq", ctypes.CFUNCTYPE(c_int, c_void_p, c_int)),
        ("_ops_13", c_void_p * 12),
        ("post_send", ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)),
        ("post_recv", ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)),
    )


class QpInitAttr(ctypes.Structure):
    _fields_ = (
        ("qp_context", c_void_p),
        ("send_cq", c_void_p),
        ("recv_cq", c_void_p),
        ("srq", c_void_p),
        ("max_send_wr", c_uint32),
        ("max_recv_wr", c_uint32),
        ("max_send_sge", c_uint32),
        ("max_recv_sge", c_uint32),
        ("max_inline_data", c_uint32),
        ("qp_type", c_int),
        ("sq_sig_all", c_int),
    )


class QpAttr(ctypes.Structure):
    _fields_ = (("qp_state", c_int), ("_rest", c_uint64 * 17))


class Qp(ctypes.Structure):
    _fields_ = (("_pointers", c_void_p * 6), ("handle", c_uint32), ("qp_num", c_uint32))


class Mr(ctypes.Structure):
    _fields_ = (
        ("context", c_void_p),
        ("pd", c_void_p),
        ("addr", c_void_p),
        ("length", c_size_t),
        ("handle", c_uint32),
        ("lkey", c_uint32),
        ("rkey", c_uint32),
    )


class Mw(ctypes.Structure):
    _fields_ = (("context", c_void_p), ("pd", c_void_p), ("rkey", c_uint32))


class Sge(ctypes.Structure):
    _fields_ = (("addr", c_uint64), ("length", c_uint32), ("lkey", c_uint32))


class RecvWr(ctypes.Structure):
    _fields_ = (("wr_id", c_uint64), ("next", c_void_p), ("sg_list", c_void_p), ("num_sge", c_int))


class SendWr(ctypes.Structure):
    _fields_ = (
        *RecvWr._fields_,
        ("opcode", c_int),
        ("send_flags", c_uint32),
        ("invalidate_rkey", c_uint32),
        ("remote_addr", c_uint64),
        ("rkey", c_uint32),
        ("_others", c_uint64 * 3),
        ("bind_mw", c_void_p),
        ("bind_rkey", c_uint32),
        ("bind_mr", c_void_p),
        ("bind_addr", c_uint64),
        ("bind_length", c_uint64),
        ("bind_access", c_uint32),
    )


class Wc(ctypes.Structure):
    _fields_ = (
        ("wr_id", c_uint64),
        ("status", c_int),
        ("opcode", c_int),
        ("vendor_err", c_uint32),
        ("byte_len", c_uint32),
        ("invalidated_rkey", c_uint32),
        ("qp_num", c_uint32),
        ("src_qp", c_uint32),
        ("wc_flags", c_uint32),
        ("_rest", c_uint32 * 2),
    )


def _invoke(name: str, result: type[c_int | c_void_p], args: tuple[object, ...]) -> int:
    function = getattr(_cm if name.startswith("rdma_") else _ib, name)
    function.restype = result
    return int(function(*(c_void_p(arg) if isinstance(arg, int) else arg for arg in args)) or 0)


def _failure(name: str, errno: int) -> OSError:
    return OSError(errno, f"{name}: {os.strerror(errno)}")


def value(name: str, *args: object) -> int:
    """Call a function that cannot fail. Every integer is passed at pointer width."""
    return _invoke(name, c_int, args)


def check(name: str, result: int) -> None:
    """Raise for either convention: a returned errno, or -1 with errno set."""
    if result:
        raise _failure(name, result if result > 0 else ctypes.get_errno())


def call(name: str, *args: object) -> None:
    check(name, value(name, *args))


def create(name: str, *args: object) -> int:
    """Call a function that returns a pointer."""
    return check_pointer(name, _invoke(name, c_void_p, args))


def check_pointer(name: str, pointer: int | None) -> int:
    """Raise for a null pointer."""
    if not pointer:
        raise _failure(name, ctypes.get_errno())
    return pointer


def text(name: str, code: int) -> str:
    return ctypes.string_at(create(name, code)).decode()


def sockaddr(address: str, port: int) -> bytes:
    family = struct.pack("=H", socket.AF_INET)
    return family + struct.pack("!H4s8x", port, socket.inet_aton(address))

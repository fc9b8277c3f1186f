// SPDX-License-Identifier: GPL-2.0

//! Whether the modules that we call are those that we were compiled against.
//!
//! LNet and the RDMA stack have no stable layouts, and the kernel compares them only if it has
//! symbol versions.

use super::{print_error, Result};
use crate::base::errno::Errno;
use crate::base::linkage::Build;
use crate::bindings::{self as c, ffi::c_char};
use core::ffi::CStr;

/// # Safety
///
/// `text` is null, or a C string that lasts as long as this module.
unsafe fn bytes(text: *const c_char) -> &'static [u8] {
    if text.is_null() {
        return &[];
    }
    // SAFETY: `text` is not null, so the caller guarantees that it is a C string that lasts as long
    // as this module.
    unsafe { CStr::from_ptr(text.cast()) }.to_bytes()
}

/// # Safety
///
/// Each string satisfies the contract of [`bytes`].
unsafe fn build(raw: &c::o2ib_build) -> Build<'static> {
    // SAFETY: The caller guarantees that each string is null, or a C string that lasts as long as
    // this module.
    let read = |text| unsafe { bytes(text) };
    let [name, version, srcversion] = [raw.name, raw.version, raw.srcversion].map(read);
    Build {
        name,
        version,
        srcversion,
        out_of_tree: raw.out_of_tree,
    }
}

/// Fails, with a line in the kernel's log, if a loaded module is not the build that we were
/// compiled against. It makes no call into those modules.
pub(crate) fn check_linkage() -> Result {
    for index in 0.. {
        // SAFETY: It gives a static record, or null past the last.
        let Some(wanted) = (unsafe { c::o2ib_built_for(index).as_ref() }) else {
            break;
        };
        // SAFETY: The name is a C string.
        let found = unsafe { c::o2ib_loaded_build(wanted.name) };
        // SAFETY: The strings are ours, or those of a module that we keep loaded by using it.
        let (wanted, found) = unsafe { (build(wanted), build(&found)) };
        if !wanted.accepts(&found) {
            print_error(format_args!(
                "not loading: built for {wanted}, but this kernel runs {found}; \
                 rebuild ko2iblnd, or remove it to use Lustre's own"
            ));
            return Err(Errno::EINVAL);
        }
    }
    Ok(())
}

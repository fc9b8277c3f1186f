// SPDX-License-Identifier: GPL-2.0

//! A debugfs directory of generated text files.

use super::{alloc, Fifo, KBox, Node, Queue, Result, Text};
use crate::base::errno::Errno;
use crate::bindings::{self as c, ffi::c_void};
use core::fmt;

/// The contents of a file. Its methods may sleep.
pub(crate) trait File: Send + Sync + 'static {
    /// An error means that the buffer is full; the call is then repeated with a larger one.
    fn show(&self, _out: &mut dyn fmt::Write) -> fmt::Result {
        Ok(())
    }

    fn store(&self, _text: &[u8]) -> Result {
        Err(Errno::EACCES)
    }
}

/// What a file's private pointer points to. It has a box of its own, so it never moves.
type Handle = *mut dyn File;

/// A debugfs directory. Dropping it waits for running reads and writes, and makes later ones fail.
///
/// # Invariants
///
/// `dentry` is what `debugfs_create_dir` returned. That may be an error pointer, which the other
/// debugfs functions accept. Each handle owns a boxed file, and outlives the directory.
pub(crate) struct Dir {
    dentry: *mut c::dentry,
    files: Queue<Handle>,
}

// SAFETY: Any thread may remove the directory, and the files are `Send`.
unsafe impl Send for Dir {}
// SAFETY: It has no `&self` methods.
unsafe impl Sync for Dir {}

impl Dir {
    pub(crate) fn new(name: &str) -> Self {
        let name = Text::<32>::new(format_args!("{name}"));
        Self {
            // SAFETY: The name ends in a NUL, and is copied.
            dentry: unsafe { c::o2ib_debugfs_create_dir(name.as_ptr()) },
            files: Queue::default(),
        }
    }

    pub(crate) fn add(&mut self, name: &str, writable: bool, file: impl File) -> Result {
        let name = Text::<32>::new(format_args!("{name}"));
        let file = alloc::boxed(file)?;
        self.files
            .push(Node::with(|| KBox::into_raw(file) as Handle)?);
        if let Some(handle) = self.files.iter().last() {
            let handle = core::ptr::from_ref(handle).cast_mut().cast();
            // SAFETY: The name is copied. The handle is in a node of `files`, which is freed only
            // after the directory has been removed.
            unsafe { c::o2ib_debugfs_create_file(self.dentry, name.as_ptr(), writable, handle) };
        }
        Ok(())
    }
}

impl Drop for Dir {
    fn drop(&mut self) {
        // SAFETY: `dentry` is what `debugfs_create_dir` returned, and is removed only here.
        unsafe { c::o2ib_debugfs_remove(self.dentry) };
        for handle in self.files.drain() {
            // SAFETY: The handle owns the box, and no reader is left.
            drop(unsafe { KBox::from_raw(*handle) });
        }
    }
}

/// # Invariants
///
/// The pointer is the `seq_file` of a `show` call in progress.
struct Seq(*mut c::seq_file);

impl fmt::Write for Seq {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        // SAFETY: The `seq_file` belongs to a `show` call that is in progress, and `text` has that
        // many bytes.
        match unsafe { c::o2ib_seq_write(self.0, text.as_ptr().cast(), text.len()) } {
            0 => Ok(()),
            _ => Err(fmt::Error),
        }
    }
}

/// # Safety
///
/// `handle` is the private pointer of a file that debugfs is keeping in place.
unsafe fn file<'a>(handle: *mut c_void) -> &'a dyn File {
    // SAFETY: `handle` points to a `Handle` that owns a boxed file. `Dir` frees both only after
    // debugfs has removed the file, which the caller guarantees has not happened.
    unsafe { &**handle.cast::<Handle>() }
}

/// # Safety
///
/// Only for the `show` operation of a file made by [`Dir::add`].
#[no_mangle]
unsafe extern "C" fn o2ib_os_show(seq: *mut c::seq_file, handle: *mut c_void) {
    // SAFETY: `handle` is the private pointer of a file that debugfs keeps in place during `show`.
    // The result can be ignored, since `seq_file` notices an overflow by itself.
    let _ = unsafe { file(handle) }.show(&mut Seq(seq));
}

/// # Safety
///
/// Only for the `write` operation of a file made by [`Dir::add`], with `len` bytes at `text`.
#[no_mangle]
unsafe extern "C" fn o2ib_os_store(handle: *mut c_void, text: *const u8, len: usize) -> i32 {
    // SAFETY: `handle` is the private pointer of a file that debugfs keeps in place during `write`,
    // and the caller passes `len` bytes at `text`.
    let (file, text) = unsafe { (file(handle), core::slice::from_raw_parts(text, len)) };
    file.store(text).map_or_else(Errno::status, |()| 0)
}

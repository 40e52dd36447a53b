//! A custom `OrtAllocator`, through which sessions on the CPU get their memory from a [`Workspace`].
//!
//! ONNX Runtime accepts one such allocator for the whole process, and does not tell it which run an
//! allocation is for. So a thread declares that with [`with_purpose`] before it calls ONNX Runtime,
//! and the allocator reads it from a thread-local. Each block has a header in front of its data,
//! which lets `free` end the right charge from nothing but the pointer.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    ffi::c_void,
    mem, ptr,
    sync::{Arc, OnceLock},
};

use despina_core::NamedTensor;
use despina_tensor::Result;
use ort::{AsPointer, environment::Environment, sys};
use parking_lot::Mutex;

use super::{
    api::ort_call,
    block::{ALIGNMENT, AlignedBlock},
    value::cpu_memory_info,
    workspace::{WorkingMemory, Workspace, WorkspaceCharge},
};

/// The true type of the C API's `Alloc`. ONNX Runtime's own allocators fail by throwing a C++
/// exception.
type UnwindingAlloc =
    unsafe extern "system-unwind" fn(*mut sys::OrtAllocator, usize) -> *mut c_void;
/// The type that the `ort` crate declares for `Alloc`, which does not allow unwinding.
type DeclaredAlloc = unsafe extern "system" fn(*mut sys::OrtAllocator, usize) -> *mut c_void;

/// The header in front of the data of each block that ONNX Runtime holds. It owns the block.
struct BlockHeader {
    block: AlignedBlock,
    accounting: Accounting,
}

const _: () = assert!(size_of::<BlockHeader>() <= ALIGNMENT);

/// How a block counts against the working memory.
enum Accounting {
    /// The block was allocated while a model loaded, and does not count.
    Weights,
    /// The block counts against the workspace of the instance that ran.
    Run(WorkspaceCharge),
    /// The block's charge is in [`POOL_CHARGES`], unless the block has become an output.
    PoolThread,
}

/// What the current thread has asked ONNX Runtime to do.
pub enum AllocationPurpose {
    Loading,
    Running(Arc<Workspace>),
}

thread_local! {
    static PURPOSE: RefCell<Option<AllocationPurpose>> = const { RefCell::new(None) };
}

/// The workspace for ONNX Runtime's own pool threads, which have no declared purpose. They run a
/// graph's nodes if its `execution_mode` is parallel.
static POOL_WORKSPACE: OnceLock<Arc<Workspace>> = OnceLock::new();
/// The charges for the blocks that pool threads have allocated, by address. Nothing shows which run
/// such a block belongs to, until the run returns it as an output.
static POOL_CHARGES: Mutex<BTreeMap<usize, WorkspaceCharge>> = Mutex::new(BTreeMap::new());

/// Ends the charges for those of a run's outputs that pool threads have allocated, as
/// [`Workspace::end_run`] does for the others.
pub fn end_pool_charges<'a>(outputs: impl Iterator<Item = &'a NamedTensor>) {
    if POOL_WORKSPACE.get().is_some_and(|workspace| workspace.used_bytes() > 0) {
        let mut charges = POOL_CHARGES.lock();
        for output in outputs {
            charges.remove(&output.tensor.buffer().address().addr());
        }
    }
}

/// Calls `work`, and attributes to `purpose` whatever ONNX Runtime allocates on this thread meanwhile.
pub fn with_purpose<T>(purpose: AllocationPurpose, work: impl FnOnce() -> T) -> T {
    /// Puts the earlier purpose back, even if `work` panics.
    struct RestoreOnDrop(Option<AllocationPurpose>);
    impl Drop for RestoreOnDrop {
        fn drop(&mut self) {
            PURPOSE.set(self.0.take());
        }
    }
    let _restore = RestoreOnDrop(PURPOSE.replace(Some(purpose)));
    work()
}

/// Registers the allocator, which sessions with `session.use_env_allocators` then use. Call it once.
pub fn register(environment: &Environment, working_memory: &Arc<WorkingMemory>) -> Result<()> {
    let has_cache = false;
    POOL_WORKSPACE.get_or_init(|| Workspace::new(working_memory, has_cache));
    // `info` cannot report an error, so the description that it returns is created here.
    cpu_memory_info()?;
    // SAFETY: the two function types differ only in that the bindings do not know of the exception,
    // and only ONNX Runtime calls the function. The table is never freed, and declares a version
    // that has no further fields.
    unsafe {
        let table = Box::leak(Box::new(sys::OrtAllocator {
            version: 17,
            Alloc: Some(mem::transmute::<UnwindingAlloc, DeclaredAlloc>(alloc)),
            Free: Some(free),
            Info: Some(info),
            ..sys::OrtAllocator::default()
        }));
        ort_call!(RegisterAllocator(environment.ptr().cast_mut(), table))
    }
}

unsafe extern "system-unwind" fn alloc(_: *mut sys::OrtAllocator, byte_size: usize) -> *mut c_void {
    let header = PURPOSE.with_borrow(|purpose| match purpose {
        Some(AllocationPurpose::Loading) => {
            let block = AlignedBlock::new(byte_size)?;
            Some(BlockHeader { block, accounting: Accounting::Weights })
        }
        Some(AllocationPurpose::Running(workspace)) => {
            let (block, charge) = workspace.allocate(byte_size)?;
            Some(BlockHeader { block, accounting: Accounting::Run(charge) })
        }
        None => {
            let (block, charge) = POOL_WORKSPACE.get()?.allocate(byte_size)?;
            POOL_CHARGES.lock().insert(block.data().addr(), charge);
            Some(BlockHeader { block, accounting: Accounting::PoolThread })
        }
    });
    let Some(header) = header else { return throw_bad_alloc() };
    let data = header.block.data();
    // SAFETY: a block has aligned room for a header in front of its data.
    unsafe { data.sub(ALIGNMENT).cast::<BlockHeader>().write(header) };
    data.cast()
}

/// Fails an allocation with a C++ exception, since kernels would use a null pointer unchecked.
///
/// Rust cannot throw one. So this asks ONNX Runtime's default allocator for more than the address
/// space holds, and lets that allocator throw.
fn throw_bad_alloc() -> *mut c_void {
    let mut default_allocator = ptr::null_mut();
    // SAFETY: the default allocator is static. Its exception passes only through this function and
    // `alloc`, whose ABIs allow that, and ONNX Runtime catches it as it does its arena's.
    unsafe {
        if ort_call!(GetAllocatorWithDefaultOptions(&mut default_allocator)).is_err() {
            return ptr::null_mut();
        }
        let Some(default_alloc) = (*default_allocator).Alloc else { return ptr::null_mut() };
        let default_alloc = mem::transmute::<DeclaredAlloc, UnwindingAlloc>(default_alloc);
        default_alloc(default_allocator, usize::MAX / 4)
    }
}

unsafe extern "system" fn free(_: *mut sys::OrtAllocator, data: *mut c_void) {
    if data.is_null() {
        return;
    }
    // SAFETY: ONNX Runtime frees only what `alloc` gave it, and only once.
    let BlockHeader { block, accounting } =
        unsafe { data.byte_sub(ALIGNMENT).cast::<BlockHeader>().read() };
    match accounting {
        Accounting::Weights => {}
        Accounting::Run(charge) => charge.release(block),
        Accounting::PoolThread => drop(POOL_CHARGES.lock().remove(&data.addr())),
    }
}

unsafe extern "system" fn info(_: *const sys::OrtAllocator) -> *const sys::OrtMemoryInfo {
    cpu_memory_info().expect("it was made before the allocator was registered")
}

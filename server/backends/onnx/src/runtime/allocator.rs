//! The allocator of ONNX Runtime's sessions on the CPU, which takes their memory from a [`Workspace`].
//!
//! ONNX Runtime takes one such allocator for the whole process, so a thread says what it is doing.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    ffi::c_void,
    mem, ptr,
    sync::{Arc, OnceLock},
};

use despina_core::Named;
use despina_tensor::Result;
use ort::{AsPointer, environment::Environment, sys};
use parking_lot::Mutex;

use super::{
    block::{ALIGNMENT, Block},
    value::{call, cpu_memory},
    workspace::{Budget, Charge, Workspace},
};

/// The C API's `Alloc`. ONNX Runtime's own throw a C++ exception when they fail.
type Alloc = unsafe extern "system-unwind" fn(*mut sys::OrtAllocator, usize) -> *mut c_void;
type AllocInBindings = unsafe extern "system" fn(*mut sys::OrtAllocator, usize) -> *mut c_void;

/// It lies in front of the data of each block that ONNX Runtime holds.
struct Header {
    block: Block,
    account: Account,
}

enum Account {
    Weights,
    Run(Charge),
    /// Its charge is in [`OTHER_CHARGES`], unless it has become an output.
    OtherThread,
}

const _: () = assert!(size_of::<Header>() <= ALIGNMENT);

pub enum Activity {
    Loading,
    Running(Arc<Workspace>),
}

thread_local! {
    static ACTIVITY: RefCell<Option<Activity>> = const { RefCell::new(None) };
}

/// For ONNX Runtime's own threads, which run a graph's nodes if its `execution_mode` is parallel.
static OTHER_THREADS: OnceLock<Arc<Workspace>> = OnceLock::new();
/// What those threads hold, by its address. Nothing tells which run a block is for until it is an output.
static OTHER_CHARGES: Mutex<BTreeMap<usize, Charge>> = Mutex::new(BTreeMap::new());

/// Ends the charges for those of a run's outputs that ONNX Runtime's own threads have made.
pub fn hand_over<'a>(outputs: impl Iterator<Item = &'a Named>) {
    if OTHER_THREADS.get().is_some_and(|workspace| workspace.used() > 0) {
        let mut charges = OTHER_CHARGES.lock();
        outputs.for_each(|output| drop(charges.remove(&output.tensor.buffer().address().addr())));
    }
}

/// What ONNX Runtime allocates on this thread during `work` is for `activity`.
pub fn during<T>(activity: Activity, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<Activity>);
    impl Drop for Restore {
        fn drop(&mut self) {
            ACTIVITY.set(self.0.take());
        }
    }
    let _restore = Restore(ACTIVITY.replace(Some(activity)));
    work()
}

/// Call it once. Sessions with `session.use_env_allocators` then use the allocator.
pub fn register(environment: &Environment, budget: &Arc<Budget>) -> Result<()> {
    OTHER_THREADS.get_or_init(|| Workspace::new(budget, false));
    cpu_memory()?;
    // SAFETY: the two types differ only in that the bindings do not know of the exception, and
    // only ONNX Runtime calls the function. The table is never freed, and is of a version that has
    // no further fields.
    unsafe {
        let table = Box::leak(Box::new(sys::OrtAllocator {
            version: 17,
            Alloc: Some(mem::transmute::<Alloc, AllocInBindings>(alloc)),
            Free: Some(free),
            Info: Some(info),
            ..sys::OrtAllocator::default()
        }));
        call!(RegisterAllocator(environment.ptr().cast_mut(), table))
    }
}

unsafe extern "system-unwind" fn alloc(_: *mut sys::OrtAllocator, byte_size: usize) -> *mut c_void {
    let header = ACTIVITY.with_borrow(|activity| match activity {
        Some(Activity::Loading) => {
            Some(Header { block: Block::new(byte_size)?, account: Account::Weights })
        }
        Some(Activity::Running(workspace)) => {
            let (block, charge) = workspace.allocate(byte_size)?;
            Some(Header { block, account: Account::Run(charge) })
        }
        None => {
            let (block, charge) = OTHER_THREADS.get()?.allocate(byte_size)?;
            OTHER_CHARGES.lock().insert(block.data().addr(), charge);
            Some(Header { block, account: Account::OtherThread })
        }
    });
    let Some(header) = header else { return fail() };
    let data = header.block.data();
    // SAFETY: a block has aligned room for a header in front of its data.
    unsafe { data.sub(ALIGNMENT).cast::<Header>().write(header) };
    data.cast()
}

/// Kernels would use a null pointer as it is, so only an exception fails a run safely. This has ONNX
/// Runtime's own allocator throw one, by asking it for more than the address space holds.
fn fail() -> *mut c_void {
    let mut default = ptr::null_mut();
    // SAFETY: the default allocator is static. Its exception passes only through this function and
    // `alloc`, whose ABIs allow that, and ONNX Runtime catches it as it does its arena's.
    unsafe {
        let found = call!(GetAllocatorWithDefaultOptions(&mut default)).is_ok();
        match found.then(|| (*default).Alloc).flatten() {
            Some(alloc) => mem::transmute::<AllocInBindings, Alloc>(alloc)(default, usize::MAX / 4),
            None => ptr::null_mut(),
        }
    }
}

unsafe extern "system" fn free(_: *mut sys::OrtAllocator, data: *mut c_void) {
    if data.is_null() {
        return;
    }
    // SAFETY: ONNX Runtime frees only what `alloc` gave it, and only once.
    let Header { block, account } = unsafe { data.byte_sub(ALIGNMENT).cast::<Header>().read() };
    match account {
        Account::Weights => {}
        Account::Run(charge) => charge.release(block),
        Account::OtherThread => drop(OTHER_CHARGES.lock().remove(&data.addr())),
    }
}

unsafe extern "system" fn info(_: *const sys::OrtAllocator) -> *const sys::OrtMemoryInfo {
    cpu_memory().expect("it was made before the allocator was registered")
}

//! The driver's functions, with the names and the signatures of `cuda.h`.
//!
//! One lock guards all state, and kernels run while it is held. A function's pointers must be valid
//! as CUDA's documentation says, so the functions do not repeat that.

#![allow(unsafe_code, non_snake_case)]

mod copies;
mod devices;
mod graphs;
mod kernels;
mod memory;
mod settings;
mod streams;

use std::{
    cell::Cell,
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
};

use self::{
    graphs::Graph,
    kernels::Function,
    memory::Memory,
    settings::Settings,
    streams::{Stream, Work},
};
use crate::{ptx::Processor, status::Status};

type Result<T = ()> = std::result::Result<T, Status>;

/// A stream, a module, a function or a graph. No number is used twice, so a stale handle is refused.
type Handle = usize;

/// It is `None` until `cuInit` has succeeded.
static DRIVER: Mutex<Option<Driver>> = Mutex::new(None);

thread_local! {
    /// The device whose primary context is current.
    static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
}

struct Driver {
    settings: Settings,
    /// The primary context of each device, by its number before `CUDA_VISIBLE_DEVICES`.
    contexts: Vec<Context>,
    memory: Memory,
    processor: Processor,
    last_handle: Handle,
}

#[derive(Default)]
struct Context {
    /// A kernel's fault, which every later call in the context returns.
    fault: Option<Status>,
    /// The work of the null stream and of the streams that order with it.
    null_queue: Vec<Work>,
    streams: BTreeMap<Handle, Stream>,
    functions: HashMap<Handle, Function>,
    /// The functions of each module.
    modules: HashMap<Handle, Vec<Handle>>,
    graphs: HashMap<Handle, Graph>,
    executable_graphs: HashMap<Handle, Arc<[Work]>>,
}

impl Driver {
    fn new(settings: Settings) -> Self {
        Self {
            contexts: settings.devices.iter().map(|_| Context::default()).collect(),
            memory: Memory::default(),
            processor: Processor::new(settings.race_checks, settings.wrong_arithmetic),
            last_handle: 0x1000,
            settings,
        }
    }

    fn new_handle(&mut self) -> Handle {
        self.last_handle += 16;
        self.last_handle
    }
}

/// Runs the body of a function that needs `cuInit`, and returns its `CUresult`.
fn with_driver(body: impl FnOnce(&mut Driver) -> Result) -> u32 {
    let mut driver = DRIVER.lock().expect("a panic in a driver function aborts the process");
    code(driver.as_mut().ok_or(Status::NotInitialized).and_then(body))
}

/// Runs the body of a function that needs a current context, and gives it that context's device.
fn with_context(body: impl FnOnce(&mut Driver, usize) -> Result) -> u32 {
    with_driver(|driver| {
        let device = CURRENT.get().ok_or(Status::InvalidContext)?;
        driver.contexts[device].fault.map_or_else(|| body(driver, device), Err)
    })
}

fn code(result: Result) -> u32 {
    result.map_or_else(|status| status as u32, |()| 0)
}

/// A pointer through which a function returns a value.
type Out<'a, T> = Option<&'a mut std::mem::MaybeUninit<T>>;

fn give<T>(out: Out<T>, value: T) -> Result {
    out.ok_or(Status::InvalidValue)?.write(value);
    Ok(())
}

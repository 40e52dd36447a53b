//! Sets the process's environment and resource limits, and ends the process.

use std::{
    env,
    io::{self, Write},
    time::Duration,
};

use despina_tensor::{Error, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Sets the environment and the limit on open files. This must run before any thread is started.
pub fn prepare() {
    // The official ONNX Runtime sends usage reports to Microsoft unless this is set as it loads.
    const NO_TELEMETRY: &str = "ORT_DISABLE_TELEMETRY";
    if env::var_os(NO_TELEMETRY).is_none() {
        // SAFETY: there is no other thread yet to read the environment.
        unsafe { env::set_var(NO_TELEMETRY, "1") };
    }
    // Each connection and each region holds a descriptor, and the usual soft limit is 1,024.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// Limits the memory and the CPU time of this process, which is a child that does risky work for a
/// server. The kernel enforces the limits even if the server has gone.
pub fn confine(byte_size: u64, time: Duration) -> Result<()> {
    let limits =
        [(Resource::Data, byte_size), (Resource::Cpu, time.as_secs() + 1), (Resource::Core, 0)];
    for (resource, limit) in limits {
        let limit = Some(getrlimit(resource).maximum.map_or(limit, |maximum| maximum.min(limit)));
        setrlimit(resource, Rlimit { current: limit, maximum: limit })
            .map_err(|error| Error::internal(format!("cannot limit the process: {error}")))?;
    }
    Ok(())
}

/// Ends the process without running the libraries' destructors. Those would tear down an engine
/// that a hung model is still using.
pub fn exit(success: bool) -> ! {
    let _ = io::stdout().flush();
    despina_core::scratch::remove_all();
    // SAFETY: `_exit` takes no pointer and does not return.
    unsafe { libc::_exit(i32::from(!success)) }
}

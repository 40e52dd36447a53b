//! What concerns the process as a whole.

use std::{
    env,
    io::{self, Write},
    time::Duration,
};

use despina_tensor::{Error, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Must run before any thread is started.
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

/// Ends this process if it takes more memory or CPU time than this, even if its parent has gone.
pub fn confine(byte_size: u64, time: Duration) -> Result<()> {
    let limits =
        [(Resource::Data, byte_size), (Resource::Cpu, time.as_secs() + 1), (Resource::Core, 0)];
    limits.into_iter().try_for_each(|(resource, limit)| {
        let limit = Some(getrlimit(resource).maximum.map_or(limit, |maximum| maximum.min(limit)));
        setrlimit(resource, Rlimit { current: limit, maximum: limit })
            .map_err(|error| Error::internal(format!("cannot limit the process: {error}")))
    })
}

/// Skips the libraries' destructors, which would pull an engine from under a model that hangs.
pub fn exit(success: bool) -> ! {
    let _ = io::stdout().flush();
    despina_core::scratch::remove_all();
    // SAFETY: it takes no pointer and does not return.
    unsafe { libc::_exit(i32::from(!success)) }
}

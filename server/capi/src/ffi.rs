//! The functions that C calls. Their comments become the header's.

use std::{
    cell::RefCell,
    ffi::{CStr, CString, c_char, c_void},
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use despina_tensor::{Error, Result};
use parking_lot::Mutex;

use crate::engine::Engine;

/// A model and its requests. Any thread may call it, and so may its callback.
pub struct DespinaEngine {
    engine: Arc<Engine>,
    /// Unlike an address, it is never used again.
    serial: u64,
    latest_error: Mutex<CString>,
}

thread_local! {
    /// The engine whose call failed last on this thread, and why.
    static OWN_ERROR: RefCell<(u64, CString)> = RefCell::default();
}

struct Callback(unsafe extern "C" fn(*const c_char, *mut c_void), *mut c_void);

// SAFETY: the caller was told that it is called on another thread.
unsafe impl Send for Callback {}

impl Callback {
    fn call(&self, json: String) {
        let json = CString::new(json).expect("JSON escapes a NUL");
        // SAFETY: the caller vouched for the function, and the text outlives the call.
        unsafe { self.0(json.as_ptr(), self.1) }
    }
}

/// Starts an engine with no model. Gives NULL if `on_chunks` is NULL, or no thread can be started.
///
/// `on_chunks` gets `user` and a JSON array of chat-completion chunks, which lasts for that call. It is
/// called on a thread of the engine's, one call at a time. A chunk's `id` is its request's id. Each
/// request ends with exactly one chunk that has `usage` and empty `choices`.
///
/// # Safety
/// `on_chunks` and `user` must stay usable until the engine has been freed. It must not throw.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn despina_engine_new(
    on_chunks: Option<unsafe extern "C" fn(json: *const c_char, user: *mut c_void)>,
    user: *mut c_void,
) -> *mut DespinaEngine {
    static ENGINES: AtomicU64 = AtomicU64::new(1);
    let start = || {
        let callback = Callback(on_chunks?, user);
        crate::log::start();
        let engine = Arc::new(Engine::start(move |json| callback.call(json)).ok()?);
        let serial = ENGINES.fetch_add(1, Relaxed);
        Some(Box::into_raw(Box::new(DespinaEngine {
            engine,
            serial,
            latest_error: Mutex::default(),
        })))
    };
    catch_unwind(AssertUnwindSafe(start)).ok().flatten().unwrap_or(ptr::null_mut())
}

/// Ends every request, delivers their last chunks, and joins the engine's threads. NULL is allowed.
///
/// Inside the callback it cannot wait for that callback's thread. There the last chunks follow once
/// the callback has returned, and those calls must not use the engine.
///
/// # Safety
/// No call on this engine may be under way or follow, other than by its callback meanwhile.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn despina_engine_free(engine: *mut DespinaEngine) {
    // SAFETY: it is null or live, by the contract.
    let Some(inner) = unsafe { engine.as_ref() }.map(|it| Arc::clone(&it.engine)) else { return };
    let _ = catch_unwind(AssertUnwindSafe(|| inner.close()));
    // SAFETY: it came from `Box::into_raw`, and the callback, which was the last other user, is done with it.
    drop(unsafe { Box::from_raw(engine) });
}

/// Loads `{"model": SOURCE}` and returns when it is ready. The object may also have `device`,
/// `threads`, and a language model's settings. Requests that are under way finish on the old model,
/// which goes on serving if this fails.
///
/// # Safety
/// `engine` must be NULL or live, and each string NULL or ended by a NUL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn despina_engine_reload(
    engine: *mut DespinaEngine,
    config_json: *const c_char,
) -> bool {
    // SAFETY: by the contract.
    unsafe { attempt(engine, |engine| engine.reload(bytes("config_json", config_json)?)) }
}

/// Ends every request, and returns when the model's memory has been freed.
///
/// # Safety
/// `engine` must be NULL or live.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn despina_engine_unload(engine: *mut DespinaEngine) -> bool {
    // SAFETY: by the contract.
    unsafe { attempt(engine, Engine::unload) }
}

/// Ends every request, and keeps later ones from reusing their prompts. The model stays.
///
/// # Safety
/// `engine` must be NULL or live.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn despina_engine_reset(engine: *mut DespinaEngine) -> bool {
    // SAFETY: by the contract.
    unsafe { attempt(engine, Engine::reset) }
}

/// Starts a chat completion, whose `model` is optional, and returns without waiting for a token.
///
/// A request that is refused gives false, and still gets a chunk with `finish_reason: "error"` and
/// then its last chunk. Nothing is sent for a NULL, or an id that is not UTF-8 or is in use. An id is
/// free again from the callback that has its last chunk.
///
/// # Safety
/// `engine` must be NULL or live, and each string NULL or ended by a NUL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn despina_engine_chat_completion(
    engine: *mut DespinaEngine,
    request_json: *const c_char,
    request_id: *const c_char,
) -> bool {
    // SAFETY: by the contract.
    unsafe {
        attempt(engine, |engine| engine.chat(bytes("request_json", request_json)?, id(request_id)?))
    }
}

/// Ends a request, whose last chunk follows. It is no error if the request has ended already.
///
/// # Safety
/// `engine` must be NULL or live, and each string NULL or ended by a NUL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn despina_engine_abort(
    engine: *mut DespinaEngine,
    request_id: *const c_char,
) -> bool {
    // SAFETY: by the contract.
    unsafe { attempt(engine, |engine| id(request_id).map(|id| engine.abort(id))) }
}

/// Why this thread's last call that gave false did so, or else any thread's. It is never NULL, and
/// lasts until this thread's next call.
///
/// # Safety
/// `engine` must be NULL or live.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn despina_engine_last_error(engine: *const DespinaEngine) -> *const c_char {
    // SAFETY: by the contract.
    let Some(engine) = (unsafe { engine.as_ref() }) else { return c"the engine is NULL".as_ptr() };
    let read = |own: &RefCell<(u64, CString)>| {
        let mut own = own.borrow_mut();
        if own.0 != engine.serial {
            *own = (0, engine.latest_error.lock().clone());
        }
        own.1.as_ptr()
    };
    OWN_ERROR.try_with(read).unwrap_or(c"the thread is ending".as_ptr())
}

/// # Safety
/// `engine` must be null or live.
unsafe fn attempt(engine: *const DespinaEngine, work: impl FnOnce(&Engine) -> Result<()>) -> bool {
    // SAFETY: by the contract.
    let Some(DespinaEngine { engine, serial, latest_error }) = (unsafe { engine.as_ref() }) else {
        return false;
    };
    let error = match catch_unwind(AssertUnwindSafe(|| work(engine))) {
        Ok(Ok(())) => return true,
        Ok(Err(error)) => error,
        Err(_) => Error::internal("the engine panicked; standard error has the details"),
    };
    let message = CString::new(error.message().replace('\0', "\\0")).unwrap_or_default();
    latest_error.lock().clone_from(&message);
    let _ = OWN_ERROR.try_with(|own| own.replace((*serial, message)));
    false
}

/// # Safety
/// `text` must be null, or ended by a NUL and live for `'a`.
unsafe fn bytes<'a>(name: &str, text: *const c_char) -> Result<&'a [u8]> {
    // SAFETY: by the contract.
    let bytes = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_bytes());
    bytes.ok_or_else(|| Error::invalid(format!("{name} is NULL")))
}

/// # Safety
/// As for [`bytes`].
unsafe fn id<'a>(text: *const c_char) -> Result<&'a str> {
    // SAFETY: by the contract.
    str::from_utf8(unsafe { bytes("request_id", text)? })
        .map_err(|error| Error::invalid(format!("request_id must be UTF-8: {error}")))
}

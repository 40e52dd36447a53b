//! The functions that C calls. cbindgen copies their names and doc comments into `despina.h`.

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

use crate::engine::ChatEngine;

/// An engine holds one model and its requests. Any thread may call the engine, and so may its callback.
pub struct DespinaEngine {
    engine: Arc<ChatEngine>,
    /// A number that identifies the engine. Unlike an address, it is never used again.
    serial: u64,
    /// The message of the last call that failed on any thread.
    latest_error: Mutex<CString>,
}

thread_local! {
    static THREAD_ERROR: RefCell<ThreadError> = RefCell::default();
}

/// The message that `despina_engine_last_error` returns on one thread, and keeps alive for it.
#[derive(Default)]
struct ThreadError {
    /// The serial of the engine whose call failed last on this thread, or 0 if the message is a copy
    /// of another thread's.
    engine_serial: u64,
    message: CString,
}

/// The caller's function that receives chunks, with the pointer that is passed back to it.
struct ChunkCallback {
    function: unsafe extern "C" fn(*const c_char, *mut c_void),
    user: *mut c_void,
}

// SAFETY: the header tells the caller that the function is called on another thread.
unsafe impl Send for ChunkCallback {}

impl ChunkCallback {
    fn call(&self, json: String) {
        let json = CString::new(json).expect("JSON escapes a NUL");
        // SAFETY: the caller vouched for the function, and the text outlives the call.
        unsafe { (self.function)(json.as_ptr(), self.user) }
    }
}

/// Starts an engine with no model. Returns NULL if `on_chunks` is NULL, or if no thread can be started.
///
/// `on_chunks` receives a JSON array of chat-completion chunks, and `user`. The JSON is valid only
/// during that call. The calls come from one of the engine's threads, one at a time. A chunk's `id` is
/// its request's id. Each request ends with exactly one chunk that has `usage` and empty `choices`.
///
/// # Safety
/// `on_chunks` and `user` must stay usable until the engine has been freed. `on_chunks` must not throw.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn despina_engine_new(
    on_chunks: Option<unsafe extern "C" fn(json: *const c_char, user: *mut c_void)>,
    user: *mut c_void,
) -> *mut DespinaEngine {
    static NEXT_SERIAL: AtomicU64 = AtomicU64::new(1);
    let start = || {
        let callback = ChunkCallback { function: on_chunks?, user };
        crate::log::start();
        let engine = Arc::new(ChatEngine::start(move |json| callback.call(json)).ok()?);
        let serial = NEXT_SERIAL.fetch_add(1, Relaxed);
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
/// If the callback frees the engine, this function cannot wait for the callback's own thread. The last
/// chunks then follow once the callback has returned, and those calls of it must not use the engine.
///
/// # Safety
/// No other call on this engine may be under way or follow, except the calls that its callback makes
/// before this function returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn despina_engine_free(engine: *mut DespinaEngine) {
    // SAFETY: the caller keeps this function's contract, so the pointer is null or not yet freed.
    let Some(handle) = (unsafe { engine.as_ref() }) else { return };
    let inner = Arc::clone(&handle.engine);
    let _ = catch_unwind(AssertUnwindSafe(|| inner.close()));
    // SAFETY: the pointer came from `Box::into_raw`. The callback was its last other user, and is done.
    drop(unsafe { Box::from_raw(engine) });
}

/// Loads `{"model": SOURCE}` and returns when the model is ready. The object may also have `device`,
/// `threads`, and a language model's settings. Requests that are under way finish on the old model,
/// which goes on serving if the load fails.
///
/// # Safety
/// `engine` must be NULL or not yet freed. Each string must be NULL or end with a NUL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn despina_engine_reload(
    engine: *mut DespinaEngine,
    config_json: *const c_char,
) -> bool {
    // SAFETY: the caller keeps this function's contract.
    unsafe { run_call(engine, |engine| engine.reload(c_bytes("config_json", config_json)?)) }
}

/// Ends every request, and returns when the model's memory has been freed.
///
/// # Safety
/// `engine` must be NULL or not yet freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn despina_engine_unload(engine: *mut DespinaEngine) -> bool {
    // SAFETY: the caller keeps this function's contract.
    unsafe { run_call(engine, ChatEngine::unload) }
}

/// Ends every request, and keeps later requests from reusing the cached prompts. The model stays loaded.
///
/// # Safety
/// `engine` must be NULL or not yet freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn despina_engine_reset(engine: *mut DespinaEngine) -> bool {
    // SAFETY: the caller keeps this function's contract.
    unsafe { run_call(engine, ChatEngine::reset) }
}

/// Starts a chat completion, whose `model` is optional, and returns without waiting for a token.
///
/// Returns false if the request is refused. Such a request still gets a chunk with
/// `finish_reason: "error"`, and then its last chunk. No chunk is sent if an argument is NULL, or if the
/// id is not UTF-8 or is in use. An id is free again once the callback receives its last chunk.
///
/// # Safety
/// `engine` must be NULL or not yet freed. Each string must be NULL or end with a NUL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn despina_engine_chat_completion(
    engine: *mut DespinaEngine,
    request_json: *const c_char,
    request_id: *const c_char,
) -> bool {
    // SAFETY: the caller keeps this function's contract.
    unsafe {
        run_call(engine, |engine| {
            engine.chat(c_bytes("request_json", request_json)?, c_id(request_id)?)
        })
    }
}

/// Ends a request, whose last chunk follows. It is no error if the request has ended already.
///
/// # Safety
/// `engine` must be NULL or not yet freed. Each string must be NULL or end with a NUL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn despina_engine_abort(
    engine: *mut DespinaEngine,
    request_id: *const c_char,
) -> bool {
    // SAFETY: the caller keeps this function's contract.
    unsafe { run_call(engine, |engine| c_id(request_id).map(|id| engine.abort(id))) }
}

/// Returns the reason that this thread's last failed call on the engine returned false. If this thread
/// has no such call, the reason is that of any thread's last. The text is never NULL, and is valid until
/// this thread's next call.
///
/// # Safety
/// `engine` must be NULL or not yet freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn despina_engine_last_error(engine: *const DespinaEngine) -> *const c_char {
    // SAFETY: the caller keeps this function's contract.
    let Some(engine) = (unsafe { engine.as_ref() }) else { return c"the engine is NULL".as_ptr() };
    let read = |error: &RefCell<ThreadError>| {
        let mut error = error.borrow_mut();
        if error.engine_serial != engine.serial {
            *error = ThreadError { engine_serial: 0, message: engine.latest_error.lock().clone() };
        }
        error.message.as_ptr()
    };
    THREAD_ERROR.try_with(read).unwrap_or(c"the thread is ending".as_ptr())
}

/// Runs the work of one C function, and returns whether it succeeded. An error or a panic is recorded
/// for `despina_engine_last_error`.
///
/// # Safety
/// `engine` must be null or not yet freed.
unsafe fn run_call(
    engine: *const DespinaEngine,
    work: impl FnOnce(&ChatEngine) -> Result<()>,
) -> bool {
    // SAFETY: the caller keeps this function's contract.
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
    let _ = THREAD_ERROR
        .try_with(|error| error.replace(ThreadError { engine_serial: *serial, message }));
    false
}

/// Returns the bytes of the C string in the argument `name`.
///
/// # Safety
/// `text` must be null, or end with a NUL and stay valid for `'a`.
unsafe fn c_bytes<'a>(name: &str, text: *const c_char) -> Result<&'a [u8]> {
    if text.is_null() {
        return Err(Error::invalid(format!("{name} is NULL")));
    }
    // SAFETY: the caller keeps this function's contract, and the pointer is not null.
    Ok(unsafe { CStr::from_ptr(text) }.to_bytes())
}

/// Returns the C string of a request's id as text.
///
/// # Safety
/// The contract is that of [`c_bytes`].
unsafe fn c_id<'a>(text: *const c_char) -> Result<&'a str> {
    // SAFETY: the caller keeps this function's contract.
    str::from_utf8(unsafe { c_bytes("request_id", text)? })
        .map_err(|error| Error::invalid(format!("request_id must be UTF-8: {error}")))
}

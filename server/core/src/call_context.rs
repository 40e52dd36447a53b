//! What each request inherits from the HTTP request or the gRPC call that it came in.

use std::sync::Arc;

use crate::{
    Request,
    routing::Routing,
    trace::{CallTrace, Trace},
};

/// Whoever reads a call's headers makes this, and the frontend hands it to
/// [`Model::submit_in`](crate::Model::submit_in). It is empty, and costs nothing, for a call that
/// nobody logs or traces on a server that is no gateway.
#[derive(Clone, Default)]
pub struct CallContext {
    pub trace: Option<Arc<CallTrace>>,
    pub routing: Option<Arc<Routing>>,
}

impl CallContext {
    /// Returns the place in the call's trace where work for this model belongs.
    pub fn trace_for(&self, model: &str) -> Option<Arc<Trace>> {
        self.trace.as_ref().map(|call| call.trace_for(model))
    }

    pub(crate) fn apply_to(&self, request: &mut Request, model: &str) {
        request.trace = self.trace_for(model);
        request.routing.clone_from(&self.routing);
    }
}

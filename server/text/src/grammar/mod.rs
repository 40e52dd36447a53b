//! Constrained decoding: holds an answer to a [`Constraint`], with llguidance.
//!
//! A constraint is written as a Lark grammar, and compiled for the model's vocabulary into a
//! [`Grammar`]. Each answer then follows that with a [`GrammarMatcher`], which masks the logits of the tokens
//! that may not come next.
//!
//! llguidance cannot be interrupted while it compiles, and a small constraint can keep it busy for
//! hours. So each new grammar is first compiled in a child process, which can be killed. The server
//! compiles the grammar itself only if that *dry run* stayed within its limits.
//!
//! | File | Job |
//! |---|---|
//! | `cache.rs` | A model's compiled grammars, so that equal constraints share the work |
//! | `compilation.rs` | The handle with which a request waits for its grammar |
//! | `queue.rs` | The threads that take a grammar through its dry run and its compilation |
//! | `lanes.rs` | Decides which waiting grammar starts next |
//! | `dry_run.rs` | The dry run, in the parent and in the child |
//! | `compiler.rs` | Compiles Lark for one vocabulary, within limits on memory |
//! | `matcher.rs` | Follows one answer through its grammar |
//! | `errors.rs` | Turns llguidance's errors and panics into ours |

mod cache;
mod compilation;
mod compiler;
pub mod dry_run;
mod errors;
mod lanes;
mod matcher;
mod queue;

use std::sync::Arc;

use despina_base::Tenant;
use despina_tensor::Result;

use self::compilation::CompileJob;
pub use self::{
    compilation::Compilation,
    compiler::Grammar,
    matcher::{GrammarMatcher, MatcherInterrupt},
    queue::ModelGrammars,
};
use crate::{Constraint, Language, constraint_limits};

impl Language {
    /// Starts to compile a constraint, unless an equal one is compiled or on its way. The call does
    /// not wait for the compiler, but checking the constraint can take milliseconds.
    pub fn compile(
        self: &Arc<Self>,
        constraint: &Constraint,
        tenant: Tenant,
    ) -> Result<Compilation> {
        let lark = constraint.to_lark()?;
        // The time of an answer shows whether its grammar was cached, so tenants share no entries.
        let key =
            blake3::Hasher::new().update(&tenant.cache_scope()).update(lark.as_bytes()).finalize();
        if let Some(job) = self.grammars.cache.lock().find(key) {
            return Ok(Compilation(job));
        }
        // This check runs without the lock, so another request may add the grammar meanwhile.
        constraint_limits::check_lark(&lark)?;
        let mut cache = self.grammars.cache.lock();
        if let Some(job) = cache.find(key) {
            return Ok(Compilation(job));
        }
        let job = Arc::new(CompileJob::new(lark));
        cache.insert(key, &job);
        drop(cache);
        queue::submit(self, &job);
        Ok(Compilation(job))
    }
}

//! Checks a remote model's config and loads the model, which asks the other server what it is like.

use std::{path::Path, sync::Arc, time::Duration};

use despina_client::{Builder, Client};
use despina_core::{
    backend::{
        self, Backend, BackendInfo, BackendTraits, LoadPlan, OptionalField, StartContext,
        StartedModel,
    },
    config::{self, ConfigDraft},
};
use despina_proto::ModelConfig;
use despina_tensor::{ErrorKind, Result};
use despina_text::{Language, LanguageParts, TextInterface};

use crate::{
    BACKEND_NAME,
    convert::from_client_error,
    forward::{Forwarder, RemoteConnection},
    remote_config,
    runtime::RuntimeThread,
    target::Target,
};

/// The context that is assumed if nothing states one. Any model has this much, whereas the other
/// server would refuse requests that relied on too high a guess.
const FALLBACK_MAX_MODEL_LEN: usize = 2048;

/// The backend for configs that say `backend: "remote"`.
#[derive(Default)]
#[non_exhaustive]
pub struct RemoteBackend;

/// A remote model whose config is complete.
struct RemotePlan {
    connection: RemoteConnection,
    /// The tokenizer and chat template, if the model's folder has them.
    language: Option<Language>,
}

impl Backend for RemoteBackend {
    fn info(&self) -> BackendInfo {
        BackendInfo {
            name: BACKEND_NAME,
            platform: BACKEND_NAME,
            default_file: "",
            default_instances: 1,
            takes_batch_of_one: false,
        }
    }

    fn traits(&self) -> BackendTraits {
        BackendTraits {
            // A remote model passes sequences and ragged inputs on to the other server.
            honoured_fields: &[OptionalField::SequenceBatching, OptionalField::RaggedBatching],
            ..BackendTraits::default()
        }
    }

    fn check(&self, draft: &mut ConfigDraft) {
        Target::check(draft);
        let ineffective_fields = [
            ("dynamic_batching", draft.config.scheduling_choice.is_some()),
            ("model_warmup", !draft.config.model_warmup.is_empty()),
        ];
        for (field, is_set) in ineffective_fields {
            if is_set {
                let advice = "set it on the other server";
                draft.warn(field, format_args!("'{field}' has no effect here; {advice}"));
            }
        }
    }

    /// Without `may_connect`, as in `despina check`, the other server is not contacted.
    fn plan(
        &self,
        draft: &mut ConfigDraft,
        version_folder: &Path,
        may_connect: bool,
    ) -> Result<Option<Box<dyn LoadPlan>>> {
        let target = Target::read(&draft.config, version_folder)?;
        let url = &target.url;
        let language = if version_folder.join("tokenizer.json").exists() {
            Some(load_language(draft, version_folder, target.max_model_len)?)
        } else {
            None
        };
        if !may_connect {
            let consequence = "the config was not checked against its model";
            draft.warn("", format_args!("{url} was not asked, so {consequence}"));
            return Ok(None);
        }

        let thread = RuntimeThread::start()?;
        let mut client = connect(&thread, target.client_builder.clone())?;
        let fetched = thread.runtime.block_on(remote_config::fetch(&client, &target));
        let is_config_checked = fetched.is_ok();
        let max_sequence_idle = fetched.as_ref().ok().and_then(max_sequence_idle);
        let lists_tensors = !draft.config.input.is_empty() && !draft.config.output.is_empty();
        match fetched {
            Ok(remote) => remote_config::reconcile(draft, remote),
            // Servers start in any order, so a complete config can do without the other server.
            Err(error) if error.kind() == ErrorKind::Unavailable && lists_tensors => {
                draft.warn("", format_args!("{url}: {error}; the config is taken as written"));
            }
            Err(error) => return Err(error.context(url)),
        }
        // A stream is read only as fast as its caller reads, and must not hold up other streams.
        if draft.config.model_transaction_policy.is_some_and(|policy| policy.decoupled) {
            client = connect(&thread, target.client_builder.clone().slow_readers())?;
        }
        if language.is_some() && !remote_config::has_text_tensors(&draft.config) {
            draft.error("", "with a tokenizer.json, the model needs the input 'text_input' and the output 'text_output'");
        }
        let connection =
            RemoteConnection { thread, client, target, is_config_checked, max_sequence_idle };
        Ok(Some(Box::new(RemotePlan { connection, language })))
    }
}

impl LoadPlan for RemotePlan {
    fn is_proxy(&self) -> bool {
        true
    }

    fn keeps_order(&self) -> bool {
        true
    }

    fn start(self: Box<Self>, context: &StartContext<'_>) -> Result<StartedModel> {
        let Self { connection, language } = *self;
        let engine = format!("'{}' at {}", connection.target.model, connection.target.url);
        let scheduler = Box::new(Forwarder::new(context, connection));
        let text = language.map(|language| {
            let takes_token_ids = backend::lists_token_inputs(context.config);
            TextInterface::Language(Arc::new(Language { takes_token_ids, ..language }))
        });
        Ok(StartedModel { engine, scheduler, text })
    }
}

/// Returns a client that runs on `thread`, and that connects when it makes its first call.
fn connect(thread: &RuntimeThread, builder: Builder) -> Result<Client> {
    let _runtime = thread.runtime.enter();
    builder.connect_lazily().map_err(from_client_error)
}

/// Returns how long a sequence may be idle on the other server, if its model takes sequences.
fn max_sequence_idle(remote: &ModelConfig) -> Option<Duration> {
    let micros = config::sequence_batching(remote)?.max_sequence_idle_microseconds;
    // To Triton, an idle limit of 0 means its default of a second.
    Some(Duration::from_micros(micros).max(Duration::from_secs(1)))
}

/// Loads the tokenizer and chat template with which the model is served over OpenAI's API.
fn load_language(
    draft: &mut ConfigDraft,
    folder: &Path,
    configured_max_model_len: Option<usize>,
) -> Result<Language> {
    let parts = LanguageParts::from_folder(folder, folder)?;
    let (stated_max_model_len, vocabulary_size) = despina_text::stated_sizes(folder)?;
    let max_model_len = configured_max_model_len.or(stated_max_model_len).unwrap_or_else(|| {
        let problem =
            format!("no file states the model's context, so it is {FALLBACK_MAX_MODEL_LEN}");
        draft.warn("parameters", format_args!("{problem}; set the parameter 'max_model_len'"));
        FALLBACK_MAX_MODEL_LEN
    });
    let vocabulary_size = vocabulary_size.unwrap_or(parts.tokenizer.size());
    parts.finish(vocabulary_size, max_model_len, |warning| draft.warn("", warning))
}

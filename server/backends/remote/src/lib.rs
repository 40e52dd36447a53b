//! The `remote` backend: a model that lives on another v2 server, and is called through the client crate.

mod completion;
mod forward;
mod session;
mod target;

use std::{
    any::Any,
    path::Path,
    sync::{Arc, OnceLock},
};

use despina_client::Client;
use despina_core::{
    backend::{Backend, BackendInfo, Context, Plan, Started},
    config::Draft,
};
use despina_tensor::{Error, ErrorKind, Result};
use despina_text::{Language, Parts};
use tokio::runtime::{Builder, Handle};

use self::{forward::Forwarder, target::Target};

const NAME: &str = "remote";

#[derive(Default)]
pub struct RemoteBackend {
    /// One thread for every remote model, from the first on.
    runtime: OnceLock<Result<Handle>>,
}

impl RemoteBackend {
    fn runtime(&self) -> Result<Handle> {
        let start = || {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            let handle = runtime.handle().clone();
            let run = move || runtime.block_on(std::future::pending::<()>());
            std::thread::Builder::new().name(NAME.to_owned()).spawn(run).map(|_| handle)
        };
        self.runtime
            .get_or_init(|| {
                start()
                    .map_err(|error| Error::unavailable(format!("cannot start a thread: {error}")))
            })
            .clone()
    }
}

impl Backend for RemoteBackend {
    fn info(&self) -> BackendInfo {
        BackendInfo {
            name: NAME,
            platform: NAME,
            default_file: "",
            default_instances: 1,
            takes_batch_of_one: false,
        }
    }

    fn check(&self, draft: &mut Draft) {
        Target::check(draft);
        let config = &draft.config;
        let unused = [
            ("dynamic_batching", config.scheduling_choice.is_some()),
            ("model_warmup", !config.model_warmup.is_empty()),
        ];
        for (field, _) in unused.into_iter().filter(|unused| unused.1) {
            draft.warn(
                field,
                format_args!("'{field}' has no effect here; set it on the other server"),
            );
        }
    }

    fn plan(
        &self,
        draft: &mut Draft,
        version_folder: &Path,
        may_download: bool,
    ) -> Result<Option<Box<dyn Plan>>> {
        let target = Target::read(&draft.config, version_folder)?;
        let has_tokenizer = version_folder.join("tokenizer.json").exists();
        let language = has_tokenizer
            .then(|| language(draft, version_folder, target.max_model_len))
            .transpose()?;
        if !may_download {
            draft.warn(
                "",
                format_args!(
                    "{} was not asked, so the config was not checked against its model",
                    target.url
                ),
            );
            return Ok(None);
        }
        let runtime = self.runtime()?;
        let client =
            runtime.block_on(async { target.builder.clone().connect_lazily() }).map_err(convert)?;
        let described = runtime.block_on(completion::describe(&client, &target));
        let is_reconciled = described.is_ok();
        let has_state = described
            .as_ref()
            .is_ok_and(|it| despina_core::config::sequence_batching(it).is_some());
        match described {
            Ok(theirs) => completion::reconcile(draft, theirs),
            // Servers start in any order, so a config that stands alone does not need the other yet.
            Err(error)
                if error.kind() == ErrorKind::Unavailable
                    && !draft.config.input.is_empty()
                    && !draft.config.output.is_empty() =>
            {
                draft.warn(
                    "",
                    format_args!("{}: {error}; the config is taken as written", target.url),
                );
            }
            Err(error) => return Err(error.context(&target.url)),
        }
        let has = |name| draft.config.input.iter().any(|input| input.name == name);
        if has_tokenizer
            && !(has("text_input")
                && draft.config.output.iter().any(|output| output.name == "text_output"))
        {
            draft.error("", "with a tokenizer.json, the model needs the input 'text_input' and the output 'text_output'");
        }
        Ok(Some(Box::new(RemotePlan {
            runtime,
            client,
            target,
            language,
            is_reconciled,
            has_state,
        })))
    }
}

fn language(draft: &mut Draft, folder: &Path, max_model_len: Option<usize>) -> Result<Language> {
    /// Any model has this much, and a limit that is too high would be refused by the other server.
    const UNKNOWN_CONTEXT: usize = 2048;
    let (parts, (context, vocabulary)) =
        (Parts::from_folder(folder, folder)?, despina_text::stated_sizes(folder)?);
    let context = max_model_len.or(context).unwrap_or_else(|| {
        draft.warn("parameters", format_args!("no file states the model's context, so it is {UNKNOWN_CONTEXT}; set the parameter 'max_model_len'"));
        UNKNOWN_CONTEXT
    });
    let vocabulary = vocabulary.unwrap_or(parts.tokenizer.size());
    parts.finish(vocabulary, context, |warning| draft.warn("", warning))
}

struct RemotePlan {
    runtime: Handle,
    client: Client,
    target: Target,
    language: Option<Language>,
    /// Whether the config was checked against the other server's.
    is_reconciled: bool,
    /// Whether the other server's config says that it takes sequences.
    has_state: bool,
}

impl Plan for RemotePlan {
    fn is_proxy(&self) -> bool {
        true
    }

    fn keeps_order(&self) -> bool {
        true
    }

    fn start(self: Box<Self>, context: &Context<'_>) -> Result<Started> {
        let Self { runtime, client, target, language, is_reconciled, has_state } = *self;
        Ok(Started {
            engine: format!("'{}' at {}", target.model, target.url),
            scheduler: Box::new(Forwarder::new(
                context,
                runtime,
                client,
                target,
                is_reconciled,
                has_state,
            )),
            attachment: language.map(|language| Arc::new(language) as Arc<dyn Any + Send + Sync>),
        })
    }
}

fn convert(error: despina_client::Error) -> Error {
    use despina_client::ErrorKind::*;
    let kind = match error.kind() {
        Invalid => ErrorKind::Invalid,
        Unsupported => ErrorKind::Unsupported,
        // To our caller, the model exists and has only lost what stands behind it.
        Unavailable | TimedOut | NotFound | Cancelled => ErrorKind::Unavailable,
        _ => ErrorKind::Internal,
    };
    Error::new(kind, error.to_string())
}

//! The `remote` backend: a model that lives on another v2 server, and is called through the client crate.

mod completion;
mod forward;
mod session;
mod target;
mod thread;

use std::{path::Path, sync::Arc, time::Duration};

use despina_client::{Builder, Client};
use despina_core::{
    backend::{Backend, BackendInfo, BackendTraits, Context, OptionalField, Plan, Started},
    config::Draft,
};
use despina_tensor::{Error, ErrorKind, Result};
use despina_text::{Language, Parts};

use self::{forward::Forwarder, target::Target, thread::Thread};

const NAME: &str = "remote";

#[derive(Default)]
#[non_exhaustive]
pub struct RemoteBackend;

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

    fn traits(&self) -> BackendTraits {
        BackendTraits {
            // A remote model passes sequences and ragged inputs on to the other server.
            honoured_fields: &[OptionalField::SequenceBatching, OptionalField::RaggedBatching],
            ..BackendTraits::default()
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
        let thread = Thread::start()?;
        let connect = |builder: Builder| {
            let _runtime = thread.runtime.enter();
            builder.connect_lazily().map_err(convert)
        };
        let mut client = connect(target.builder.clone())?;
        let described = thread.runtime.block_on(completion::describe(&client, &target));
        let is_reconciled = described.is_ok();
        let batching = described.as_ref().ok().and_then(despina_core::config::sequence_batching);
        // To Triton, an idle limit of 0 means its default of a second.
        let max_sequence_idle = batching.map(|batching| {
            Duration::from_micros(batching.max_sequence_idle_microseconds)
                .max(Duration::from_secs(1))
        });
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
        // A stream is read only as fast as its caller reads.
        if draft.config.model_transaction_policy.is_some_and(|policy| policy.decoupled) {
            client = connect(target.builder.clone().slow_readers())?;
        }
        let has = |name| draft.config.input.iter().any(|input| input.name == name);
        if has_tokenizer
            && !(has("text_input")
                && draft.config.output.iter().any(|output| output.name == "text_output"))
        {
            draft.error("", "with a tokenizer.json, the model needs the input 'text_input' and the output 'text_output'");
        }
        Ok(Some(Box::new(RemotePlan {
            thread,
            client,
            target,
            language,
            is_reconciled,
            max_sequence_idle,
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
    thread: Thread,
    client: Client,
    target: Target,
    language: Option<Language>,
    /// Whether the config was checked against the other server's.
    is_reconciled: bool,
    /// The idle limit of its sequences, if the other server's config says that it takes any.
    max_sequence_idle: Option<Duration>,
}

impl Plan for RemotePlan {
    fn is_proxy(&self) -> bool {
        true
    }

    fn keeps_order(&self) -> bool {
        true
    }

    fn start(self: Box<Self>, context: &Context<'_>) -> Result<Started> {
        let Self { thread, client, target, language, is_reconciled, max_sequence_idle } = *self;
        Ok(Started {
            engine: format!("'{}' at {}", target.model, target.url),
            scheduler: Box::new(Forwarder::new(
                context,
                thread,
                client,
                target,
                is_reconciled,
                max_sequence_idle,
            )),
            text: language.map(|language| {
                let takes_token_ids = despina_core::backend::lists_token_inputs(context.config);
                despina_text::TextInterface::Language(Arc::new(Language {
                    takes_token_ids,
                    ..language
                }))
            }),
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
    despina_core::Sequence::recognise_refusal(Error::new(kind, error.to_string()))
}

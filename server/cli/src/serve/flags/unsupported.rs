//! Triton's flags that Despina does not implement.
//!
//! A command line that has them still parses, so that each can be reported by name. A flag is refused
//! if going without it would be unsafe or wrong. Any other gets a warning.

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use despina_tensor::{Error, Result};

/// The flags that are refused unless they are turned off, each with what to do instead.
const REFUSED: [(&str, &str); 3] = [
    ("allow-sagemaker", "call the v2 routes on the HTTP port"),
    ("allow-vertex-ai", "call the v2 routes on the HTTP port"),
    ("model-namespacing", "give each model a name of its own"),
];

/// The flags that get a warning which says what to do instead.
const REPLACED: [(&str, &str); 1] =
    [("model-load-gpu-limit", "limit each language model with --gpu-memory-utilization")];

/// The flags that only get a warning.
const IGNORED: &str = "\
    allow-gpu-metrics buffer-manager-thread-count cache-directory cuda-memory-pool-byte-size \
    cuda-virtual-address-size enable-peer-access grpc-header-forward-pattern \
    grpc-http2-max-ping-strikes grpc-http2-max-pings-without-data \
    grpc-http2-min-recv-ping-interval-without-data grpc-infer-allocation-pool-size \
    grpc-infer-thread-count grpc-keepalive-permit-without-calls grpc-max-connection-age \
    grpc-max-connection-age-grace grpc-max-response-pool-size \
    host-policy http-header-forward-pattern http-thread-count metrics-config \
    metrics-interval-ms min-supported-compute-capability \
    pinned-memory-pool-byte-size repoagent-directory response-cache-byte-size sagemaker-port \
    sagemaker-safe-port-range sagemaker-thread-count \
    vertex-ai-default-model vertex-ai-port \
    vertex-ai-thread-count";

fn names() -> impl Iterator<Item = &'static str> {
    REFUSED.iter().chain(&REPLACED).map(|(name, _)| *name).chain(IGNORED.split(' '))
}

/// The unsupported flags that were given, each with its last value.
pub struct UnsupportedFlags(Vec<(&'static str, String)>);

impl UnsupportedFlags {
    /// Warns of each ignored flag, and fails at the first refused one.
    pub fn report(&self) -> Result<()> {
        for (name, value) in &self.0 {
            let is_off = ["false", "off", "0"].contains(&value.to_lowercase().as_str());
            match REFUSED.iter().find(|(refused, _)| refused == name) {
                Some(_) if is_off => {}
                Some((_, advice)) => {
                    return Err(Error::unsupported(format!("--{name} is not supported; {advice}")));
                }
                None => {
                    let replaced = REPLACED.iter().find(|(replaced, _)| replaced == name);
                    let advice =
                        replaced.map(|(_, advice)| format!("; {advice}")).unwrap_or_default();
                    tracing::warn!("--{name} is not supported, and has no effect{advice}");
                }
            }
        }
        Ok(())
    }
}

impl Args for UnsupportedFlags {
    fn augment_args(command: Command) -> Command {
        command.args(names().map(|name| {
            Arg::new(name).long(name).action(ArgAction::Set).allow_negative_numbers(true).hide(true)
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for UnsupportedFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let with_value = |name| Some((name, matches.get_one::<String>(name)?.clone()));
        Ok(Self(names().filter_map(with_value).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

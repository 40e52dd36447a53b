//! `despina chat`: a conversation with a running server.

use std::{
    io::{self, BufRead, BufReader, IsTerminal, Write},
    time::Duration,
};

use clap::Args;
use despina_tensor::{Error, Result};
use serde_json::{Value, json};
use ureq::{Agent, Body, http::Request};

#[derive(Args)]
pub struct Flags {
    /// Send this and exit [default: a message for each line of standard input]
    message: Vec<String>,

    /// The server's address, with or without /v1
    #[arg(long, env = "DESPINA_URL", default_value = "http://127.0.0.1:8000")]
    url: String,

    /// [default: the first that the server lists]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,

    #[arg(long, value_name = "KEY", env = "DESPINA_API_KEY", hide_env_values = true)]
    api_key: Option<String>,

    /// The system message
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,

    /// [default: the model's]
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,

    /// The longest answer [default: the model's]
    #[arg(long, value_name = "N")]
    max_tokens: Option<u32>,

    #[command(flatten)]
    certificates: crate::certificates::CertificateFlags,
}

struct Client<'a> {
    flags: &'a Flags,
    agent: Agent,
    base: String,
}

pub fn run(flags: &Flags) -> Result<()> {
    let client = Client::new(flags)?;
    let model = flags.model.clone().map_or_else(|| client.first_model(), Ok)?;
    let mut history =
        Vec::from_iter(flags.system.iter().map(|text| json!({"role": "system", "content": text})));
    if !flags.message.is_empty() {
        return client.exchange(&model, &mut history, &flags.message.join(" "));
    }
    let is_interactive = io::stdin().is_terminal();
    if is_interactive {
        crate::print_line(format_args!(
            "Talking to {model}. /clear starts again, and /exit or Ctrl-D leaves."
        ));
    }
    let opening = history.len();
    loop {
        if is_interactive {
            show("> ")?;
        }
        let Some(line) = io::stdin().lines().next() else { return Ok(()) };
        match line
            .map_err(|error| Error::invalid(format!("cannot read the message: {error}")))?
            .trim()
        {
            "" => {}
            "/exit" => return Ok(()),
            "/clear" => history.truncate(opening),
            message => match client.exchange(&model, &mut history, message) {
                Err(error) if is_interactive => crate::print_line(format_args!("error: {error}")),
                outcome => outcome?,
            },
        }
    }
}

impl<'a> Client<'a> {
    fn new(flags: &'a Flags) -> Result<Self> {
        let url = flags.url.trim_end_matches('/').trim_end_matches("/v1");
        let base = format!("{}{url}/v1", if url.contains("://") { "" } else { "http://" });
        let mut config = Agent::config_builder()
            .tls_config(flags.certificates.for_http()?)
            .http_status_as_error(false)
            .timeout_connect(Some(Duration::from_secs(10)));
        // A proxy's loopback is not ours.
        if ["://127.", "://localhost", "://[::1]"].iter().any(|host| base.contains(host)) {
            config = config.proxy(None);
        }
        Ok(Self { flags, agent: config.build().into(), base })
    }

    fn first_model(&self) -> Result<String> {
        let list = read_json(self.call("GET", "models", String::new())?);
        let first = list["data"][0]["id"].as_str().map(str::to_owned);
        first.ok_or_else(|| Error::not_found(format!("{} serves no language model", self.base)))
    }

    /// The history grows only if the answer came whole.
    fn exchange(&self, model: &str, history: &mut Vec<Value>, message: &str) -> Result<()> {
        let mut messages = history.clone();
        messages.push(json!({"role": "user", "content": message}));
        let Flags { temperature, max_tokens, .. } = self.flags;
        let request = json!({
            "model": model, "messages": messages, "stream": true,
            "temperature": temperature, "max_tokens": max_tokens,
        });
        let events = BufReader::new(
            self.call("POST", "chat/completions", request.to_string())?.into_reader(),
        );
        let mut answer = String::new();
        for line in events.lines().map_while(io::Result::ok) {
            let Some(data) = line.strip_prefix("data:").map(str::trim) else { continue };
            if data == "[DONE]" {
                messages.push(json!({"role": "assistant", "content": answer}));
                *history = messages;
                return show("\n");
            }
            let chunk: Value = serde_json::from_str(data).unwrap_or_default();
            if let Some(message) = chunk["error"]["message"].as_str() {
                return Err(Error::internal(message));
            }
            let text = chunk["choices"][0]["delta"]["content"].as_str().unwrap_or_default();
            answer += text;
            // A model's text must not drive the terminal.
            show(
                &text.replace(|letter: char| letter.is_control() && !"\n\t".contains(letter), ""),
            )?;
        }
        Err(Error::unavailable("the connection closed before the answer was whole"))
    }

    fn call(&self, method: &str, route: &str, body: String) -> Result<Body> {
        let url = format!("{}/{route}", self.base);
        let mut request =
            Request::builder().method(method).uri(&url).header("content-type", "application/json");
        if let Some(key) = &self.flags.api_key {
            request = request.header("authorization", format!("Bearer {key}"));
        }
        let response = request
            .body(body)
            .map_err(ureq::Error::from)
            .and_then(|request| self.agent.run(request));
        let (head, body) = response
            .map_err(|error| {
                Error::unavailable(format!(
                    "cannot reach {url}: {error}; start despina serve, or pass --url"
                ))
            })?
            .into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        let advice = if head.status == 401 { " (pass --api-key)" } else { "" };
        let answer = read_json(body);
        let message = answer["error"]["message"].as_str().unwrap_or("check --url");
        Err(Error::invalid(format!("{}: {message}{advice}", head.status)))
    }
}

fn read_json(mut body: Body) -> Value {
    serde_json::from_slice(&body.read_to_vec().unwrap_or_default()).unwrap_or_default()
}

fn show(text: &str) -> Result<()> {
    let mut output = io::stdout();
    let written = output.write_all(text.as_bytes()).and_then(|()| output.flush());
    written.map_err(|error| Error::unavailable(format!("cannot write the answer: {error}")))
}

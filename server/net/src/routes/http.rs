//! The routes of the HTTP port.
//!
//! The first row that matches a request answers it, and a `get` row also answers HEAD. In a path:
//!
//! - `{model}`, `{region}` and `{version}` each match one segment.
//! - `{*model}` matches all the remaining segments, since a hub id has a slash in it.
//! - A part in brackets may be left out.
//!
//! [`PathSpace`](super::pattern::PathSpace) says how a path is decoded, and which prefixes and
//! slashes do not count.

use despina_console::Endpoint as ConsoleEndpoint;
use despina_openai::Endpoint as OpenAiEndpoint;
use despina_v2::{AdminEndpoint, HttpEndpoint as V2Endpoint};

use super::rules::*;
use crate::access::AccessRule;

#[rustfmt::skip]
pub static ROUTES: &[HttpRoute] = {
    use {AdminEndpoint::*, ConsoleEndpoint::*, OpenAiEndpoint::*, V2Endpoint::*};
    &[
        // These routes of KServe v2 run a model. The first must stay first, for `INFER_ROUTE`.
        post("/v2/models/{model}[/versions/{version}]/infer", INFERENCE, v2(Infer))
            .doc("Run a model on tensors").takes("InferRequest").returns("InferResponse").or_type(BINARY),
        post("/v2/models/{model}[/versions/{version}]/generate", INFERENCE, v2(Generate))
            .doc("Run a model on a flat object").takes("GenerateRequest").returns("Object"),
        post("/v2/models/{model}[/versions/{version}]/generate_stream", INFERENCE, v2(GenerateStream))
            .doc("The same, with an event for each response").takes("GenerateRequest").returns("Object").or_type(EVENTS),

        // These routes describe the server and its models.
        get("/v2", METADATA, v2_admin(ServerMetadata))
            .doc("The server's name, version and extensions").returns("ServerMetadata"),
        get("/v2/health/live", SERVER_HEALTH, v2_admin(ServerLive)).unlogged()
            .doc("Whether the server is running"),
        get("/v2/health/ready", SERVER_HEALTH, v2_admin(ServerReady)).unlogged()
            .doc("Whether it should be sent requests; 400 is no"),
        get("/v2/models/stats", STATISTICS, v2_admin(ModelStatistics))
            .doc("Every model's statistics").returns("Statistics"),
        get("/v2/models/{model}[/versions/{version}]", METADATA, v2_admin(ModelMetadata))
            .doc("A model's inputs and outputs").returns("ModelMetadata"),
        get("/v2/models/{model}[/versions/{version}]/ready", MODEL_HEALTH, v2_admin(ModelReady))
            .doc("Whether a model is served; 400 is no"),
        get("/v2/models/{model}[/versions/{version}]/config", MODEL_CONFIG, v2_admin(ModelConfig))
            .doc("A model's completed config").returns("Object"),
        get("/v2/models/{model}[/versions/{version}]/stats", STATISTICS, v2_admin(ModelStatistics))
            .doc("A model's statistics").returns("Statistics"),

        // These routes are Triton's extension for the model repository.
        post("/v2/repository/index", REPOSITORY_READ, v2_admin(RepositoryIndex))
            .doc("Every model's state, and why any failed").takes("IndexRequest").returns("Index"),
        post("/v2/repository/models/{model}/load", REPOSITORY_ADMIN, v2_admin(LoadModel))
            .doc("Load or reload a model").takes("LoadRequest"),
        post("/v2/repository/models/{model}/unload", REPOSITORY_ADMIN, v2_admin(UnloadModel))
            .doc("Unload a model").takes("UnloadRequest"),

        // These routes are Triton's extensions for shared memory.
        get("/v2/systemsharedmemory[/region/{region}]/status", SHARED_MEMORY, v2_admin(SystemRegionStatus))
            .doc("Regions of shared memory").returns("Regions"),
        post("/v2/systemsharedmemory/region/{region}/register", SHARED_MEMORY, v2_admin(RegisterSystemRegion))
            .aliases(&["/v2/systemsharedmemory/register"])
            .doc("Register shared memory").takes("SystemRegion"),
        post("/v2/systemsharedmemory[/region/{region}]/unregister", SHARED_MEMORY, v2_admin(UnregisterSystemRegion))
            .doc("Unregister shared memory"),
        get("/v2/cudasharedmemory[/region/{region}]/status", SHARED_MEMORY, v2_admin(CudaRegionStatus))
            .doc("Regions of GPU memory").returns("Regions"),
        post("/v2/cudasharedmemory/region/{region}/register", SHARED_MEMORY, v2_admin(RegisterCudaRegion))
            .aliases(&["/v2/cudasharedmemory/register"])
            .doc("Register GPU memory").takes("CudaRegion"),
        post("/v2/cudasharedmemory[/region/{region}]/unregister", SHARED_MEMORY, v2_admin(UnregisterCudaRegion))
            .doc("Unregister GPU memory"),

        // These routes are Triton's extensions for the log and for traces.
        get("/v2/logging", LOGGING_ADMIN, v2_admin(LogSettings))
            .doc("The log's settings").returns("LogSettings"),
        post("/v2/logging", LOGGING_ADMIN, v2_admin(LogSettings))
            .doc("Change the log's settings").takes("LogSettings").returns("LogSettings"),
        get("/v2[/models/{model}]/trace/setting", TRACE_ADMIN, v2_admin(TraceSettings))
            .aliases(&["/v2/models/{model}/versions/{version}/trace/setting"])
            .doc("The settings of traces").returns("TraceSettings"),
        post("/v2[/models/{model}]/trace/setting", TRACE_ADMIN, v2_admin(TraceSettings))
            .aliases(&["/v2/models/{model}/versions/{version}/trace/setting"])
            .doc("Change them; null clears one").takes("TraceSettings").returns("TraceSettings"),

        // These routes are OpenAI's API and its common extensions. Each also answers under `/api`.
        get("/v1/models", METADATA, openai(ListModels))
            .doc("The language models and encoders").returns("ModelList"),
        get("/v1/models/{*model}", METADATA, openai(RetrieveModel))
            .doc("One of them").returns("ModelCard"),
        post("/v1/chat/completions", INFERENCE, openai(ChatCompletions))
            .doc("Answer a conversation").takes("ChatRequest").returns("Completion").or_type(EVENTS),
        post("/v1/completions", INFERENCE, openai(Completions))
            .doc("Continue a prompt").takes("CompletionRequest").returns("Completion").or_type(EVENTS),
        post("/v1/responses", INFERENCE, openai(Responses))
            .doc("The Responses API, without storage").takes("ResponsesRequest").returns("ResponsesResponse").or_type(EVENTS),
        post("/v1/embeddings", INFERENCE, openai(Embeddings))
            .doc("A vector for each text").takes("EmbeddingsRequest").returns("Embeddings"),
        post("/v1/rerank", INFERENCE, openai(Rerank))
            .doc("Documents in order of relevance").takes("RerankRequest").returns("Ranking"),
        post("/v1/beta/relevance", INFERENCE, openai(Relevance))
            .doc("A score for each document").takes("RerankRequest").returns("Object"),

        // These routes are not OpenAI's. Each also answers under `/v1` and `/api`.
        post("/apply-template", INFERENCE, openai(ApplyTemplate))
            .doc("The prompt that a conversation becomes").takes("ChatRequest").returns("Prompt"),
        post("/tokenize", INFERENCE, openai(Tokenize))
            .doc("From text to tokens").takes("TokenizeRequest").returns("Tokens"),
        post("/detokenize", INFERENCE, openai(Detokenize))
            .doc("From tokens to text").takes("DetokenizeRequest").returns("Prompt"),

        // These routes are the console's. The page holds no data, so it needs no key.
        get("/ui", PUBLIC, console(Page)),
        get("/ui/", PUBLIC, console(RedirectToPage)).unlogged(),
        get("/ui/page.js", PUBLIC, console(Script)).unlogged(),
        get("/ui/page.css", PUBLIC, console(Stylesheet)).unlogged(),
        get("/ui/state", CONSOLE_STATE, console(State)).unlogged(),
        get("/openapi.json", METADATA, console(OpenApi))
            .doc("This description").returns("Object"),
    ]
};

/// The route of inference, which most requests reach without a search of the table.
pub static INFER_ROUTE: &HttpRoute = &ROUTES[0];

const BINARY: &str = "application/octet-stream";
const EVENTS: &str = "text/event-stream";

/// One row of the table.
pub struct HttpRoute {
    pub method: &'static str,
    pub path: &'static str,
    /// Further paths that reach this route. The OpenAPI description leaves them out.
    pub aliases: &'static [&'static str],
    pub access: AccessRule,
    /// Whether the request log has a line for each call. Probes and the console's polling have none.
    pub is_logged: bool,
    pub endpoint: RouteEndpoint,
    pub doc: RouteDoc,
}

/// What the OpenAPI description says about a route. Schemas are named as in `schemas.json`.
pub struct RouteDoc {
    /// A route with no summary is left out of the description.
    pub summary: Option<&'static str>,
    pub request_schema: Option<&'static str>,
    pub response_schema: Option<&'static str>,
    /// A content type that the response may have in place of JSON.
    pub other_response_type: Option<&'static str>,
}

/// The frontend that answers a route, and which of that frontend's endpoints does.
#[derive(Clone, Copy)]
pub enum RouteEndpoint {
    V2(V2Endpoint),
    OpenAi(OpenAiEndpoint),
    Console(ConsoleEndpoint),
}

/// One of the frontends on the HTTP port. Each has its own form of error.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Frontend {
    V2,
    OpenAi,
    Console,
}

impl RouteEndpoint {
    pub fn frontend(self) -> Frontend {
        match self {
            Self::V2(_) => Frontend::V2,
            Self::OpenAi(_) => Frontend::OpenAi,
            Self::Console(_) => Frontend::Console,
        }
    }
}

impl HttpRoute {
    const fn aliases(mut self, aliases: &'static [&'static str]) -> Self {
        self.aliases = aliases;
        self
    }

    const fn unlogged(mut self) -> Self {
        self.is_logged = false;
        self
    }

    const fn doc(mut self, summary: &'static str) -> Self {
        self.doc.summary = Some(summary);
        self
    }

    const fn takes(mut self, schema: &'static str) -> Self {
        self.doc.request_schema = Some(schema);
        self
    }

    const fn returns(mut self, schema: &'static str) -> Self {
        self.doc.response_schema = Some(schema);
        self
    }

    const fn or_type(mut self, content_type: &'static str) -> Self {
        self.doc.other_response_type = Some(content_type);
        self
    }
}

const fn get(path: &'static str, access: AccessRule, endpoint: RouteEndpoint) -> HttpRoute {
    let doc = RouteDoc {
        summary: None,
        request_schema: None,
        response_schema: None,
        other_response_type: None,
    };
    HttpRoute { method: "GET", path, aliases: &[], access, is_logged: true, endpoint, doc }
}

const fn post(path: &'static str, access: AccessRule, endpoint: RouteEndpoint) -> HttpRoute {
    HttpRoute { method: "POST", ..get(path, access, endpoint) }
}

const fn v2(endpoint: V2Endpoint) -> RouteEndpoint {
    RouteEndpoint::V2(endpoint)
}

const fn v2_admin(endpoint: AdminEndpoint) -> RouteEndpoint {
    RouteEndpoint::V2(V2Endpoint::Admin(endpoint))
}

const fn openai(endpoint: OpenAiEndpoint) -> RouteEndpoint {
    RouteEndpoint::OpenAi(endpoint)
}

const fn console(endpoint: ConsoleEndpoint) -> RouteEndpoint {
    RouteEndpoint::Console(endpoint)
}

//! The HTTP routes in OpenAPI 3.1. The bodies' schemas are in `schemas.json`.

use serde_json::{Map, Value, json};

use self::Key::{Admin, Either, Inference};
use despina_web::Key;

const SCHEMAS: &str = include_str!("schemas.json");

/// A method and a path, in which a part in brackets may be left out; its key; what it does; and the
/// schemas of its request and its response, if they have bodies.
type Route = (&'static str, Key, &'static str, &'static str, &'static str);

#[rustfmt::skip]
const V2: [Route; 25] = [
    ("get /v2", Either, "The server's name, version and extensions", "", "ServerMetadata"),
    ("get /v2/health/live", Key::None, "Whether the server is running", "", ""),
    ("get /v2/health/ready", Key::None, "Whether it should be sent requests; 400 is no", "", ""),
    ("get /v2/models/{model}[/versions/{version}]", Either, "A model's inputs and outputs", "", "ModelMetadata"),
    ("get /v2/models/{model}[/versions/{version}]/ready", Either, "Whether a model is served; 400 is no", "", ""),
    ("get /v2/models/{model}[/versions/{version}]/config", Either, "A model's completed config", "", "Object"),
    ("get /v2/models/{model}[/versions/{version}]/stats", Either, "A model's statistics", "", "Statistics"),
    ("get /v2/models/stats", Either, "Every model's statistics", "", "Statistics"),
    ("post /v2/models/{model}[/versions/{version}]/infer", Inference, "Run a model on tensors", "InferRequest", "InferResponse"),
    ("post /v2/models/{model}[/versions/{version}]/generate", Inference, "Run a model on a flat object", "GenerateRequest", "Object"),
    ("post /v2/models/{model}[/versions/{version}]/generate_stream", Inference, "The same, with an event for each response", "GenerateRequest", "Object"),
    ("post /v2/repository/index", Either, "Every model's state, and why any failed", "IndexRequest", "Index"),
    ("post /v2/repository/models/{model}/load", Admin, "Load or reload a model", "LoadRequest", ""),
    ("post /v2/repository/models/{model}/unload", Admin, "Unload a model", "UnloadRequest", ""),
    ("get /v2/systemsharedmemory[/region/{region}]/status", Inference, "Regions of shared memory", "", "Regions"),
    ("post /v2/systemsharedmemory/region/{region}/register", Inference, "Register shared memory", "SystemRegion", ""),
    ("post /v2/systemsharedmemory[/region/{region}]/unregister", Inference, "Unregister shared memory", "", ""),
    ("get /v2/cudasharedmemory[/region/{region}]/status", Inference, "Regions of GPU memory", "", "Regions"),
    ("post /v2/cudasharedmemory/region/{region}/register", Inference, "Register GPU memory", "CudaRegion", ""),
    ("post /v2/cudasharedmemory[/region/{region}]/unregister", Inference, "Unregister GPU memory", "", ""),
    ("get /v2/logging", Admin, "The log's settings", "", "LogSettings"),
    ("post /v2/logging", Admin, "Change the log's settings", "LogSettings", "LogSettings"),
    ("get /v2[/models/{model}]/trace/setting", Admin, "The settings of traces", "", "TraceSettings"),
    ("post /v2[/models/{model}]/trace/setting", Admin, "Change them; null clears one", "TraceSettings", "TraceSettings"),
    ("get /openapi.json", Either, "This description", "", "Object"),
];

#[rustfmt::skip]
const OPENAI: [Route; 11] = [
    ("get /v1/models", Either, "The language models and encoders", "", "ModelList"),
    ("get /v1/models/{model}", Either, "One of them", "", "ModelCard"),
    ("post /v1/chat/completions", Inference, "Answer a conversation", "ChatRequest", "Completion"),
    ("post /v1/completions", Inference, "Continue a prompt", "CompletionRequest", "Completion"),
    ("post /v1/responses", Inference, "The Responses API, without storage", "ResponsesRequest", "ResponsesResponse"),
    ("post /v1/embeddings", Inference, "A vector for each text", "EmbeddingsRequest", "Embeddings"),
    ("post /v1/rerank", Inference, "Documents in order of relevance", "RerankRequest", "Ranking"),
    ("post /v1/beta/relevance", Inference, "A score for each document", "RerankRequest", "Object"),
    ("post /apply-template", Inference, "The prompt that a conversation becomes", "ChatRequest", "Prompt"),
    ("post /tokenize", Inference, "From text to tokens", "TokenizeRequest", "Tokens"),
    ("post /detokenize", Inference, "From tokens to text", "DetokenizeRequest", "Prompt"),
];

pub fn describe() -> Value {
    let mut paths = json!({});
    for (routes, tag, error) in
        [(&V2[..], "KServe v2", "Error"), (&OPENAI, "OpenAI", "OpenAiError")]
    {
        for route in routes {
            let (method, pattern) = route.0.split_once(' ').expect("it begins with its method");
            let parts = Vec::from_iter(pattern.split(['[', ']']));
            for path in [parts.iter().step_by(2).copied().collect(), parts.concat()] {
                paths[&path][method] = operation(route, (method, &path), tag, error);
            }
        }
    }
    let bearer = |flag: &str| json!({"type": "http", "scheme": "bearer", "description": format!("Needed if the server has {flag}")});
    json!({
        "openapi": "3.1.0",
        "info": {"title": "Despina", "version": env!("CARGO_PKG_VERSION")},
        "paths": paths,
        "components": {
            "schemas": serde_json::from_str::<Value>(SCHEMAS).expect("it is JSON"),
            "securitySchemes": {"apiKey": bearer("--api-key"), "adminKey": bearer("--admin-key")},
        },
    })
}

fn operation(
    &(_, key, summary, request, response): &Route,
    (method, path): (&str, &str),
    tag: &str,
    error: &str,
) -> Value {
    let content = |name: &str| json!({"application/json": {"schema": {"$ref": format!("#/components/schemas/{name}")}}});
    let parameters =
        path.split('/').filter_map(|it| it.strip_prefix('{')?.strip_suffix('}')).map(|name| {
            let schema = if name == "version" {
                json!({"type": "integer", "minimum": 0})
            } else {
                json!({"type": "string"})
            };
            json!({"name": name, "in": "path", "required": true, "schema": schema})
        });
    let schemes: &[&str] = match key {
        Key::None => &[],
        Either => &["apiKey", "adminKey"],
        Inference => &["apiKey"],
        Admin => &["adminKey"],
    };
    let words =
        path.split(|letter: char| !letter.is_ascii_alphanumeric()).filter(|it| !it.is_empty());
    let mut operation = json!({
        "operationId": Vec::from_iter([method].into_iter().chain(words)).join("_"),
        "tags": [tag],
        "summary": summary,
        "parameters": Vec::from_iter(parameters),
        "security": Vec::from_iter(schemes.iter().map(|&name| Map::from_iter([(name.into(), json!([]))]))),
        "responses": {
            "200": {"description": "Success"},
            "default": {"description": "A failure, with its cause and what would work", "content": content(error)},
        },
    });
    if !request.is_empty() {
        operation["requestBody"] = json!({"content": content(request)});
    }
    if !response.is_empty() {
        operation["responses"]["200"]["content"] = content(response);
    }
    // What a request may ask for in place of one JSON object.
    let other = match response {
        "InferResponse" => Some("application/octet-stream"),
        "Completion" | "ResponsesResponse" => Some("text/event-stream"),
        _ => path.ends_with("_stream").then_some("text/event-stream"),
    };
    other.into_iter().for_each(|kind| operation["responses"]["200"]["content"][kind] = json!({}));
    operation
}

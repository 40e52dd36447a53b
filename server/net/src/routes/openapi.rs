//! Describes the HTTP route table in OpenAPI 3.1. The schemas of the bodies are in `schemas.json`.

use std::iter;

use serde_json::{Value, json};

use super::{
    http::{Frontend, HttpRoute, ROUTES},
    pattern::expand_brackets,
};
use crate::access::RequiredKey;

const SCHEMAS: &str = include_str!("schemas.json");

/// Returns the document that is served at `/openapi.json`.
pub fn describe() -> Value {
    let mut paths = json!({});
    for route in ROUTES.iter().filter(|route| route.doc.summary.is_some()) {
        let method = route.method.to_ascii_lowercase();
        // OpenAPI has no way to say that a parameter may hold a slash.
        for path in expand_brackets(&route.path.replace("{*", "{")) {
            paths[&path][&method] = operation(route, &method, &path);
        }
    }
    let schemas: Value = serde_json::from_str(SCHEMAS).expect("schemas.json is JSON");
    json!({
        "openapi": "3.1.0",
        "info": {"title": "Despina", "version": env!("CARGO_PKG_VERSION")},
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {
                "apiKey": bearer_scheme("--api-key"),
                "adminKey": bearer_scheme("--admin-key"),
            },
        },
    })
}

fn operation(route: &HttpRoute, method: &str, path: &str) -> Value {
    let (tag, error_schema) = match route.endpoint.frontend() {
        Frontend::V2 | Frontend::Console => ("KServe v2", "Error"),
        Frontend::OpenAi => ("OpenAI", "OpenAiError"),
    };
    let mut operation = json!({
        "operationId": operation_id(method, path),
        "tags": [tag],
        "summary": route.doc.summary,
        "parameters": path_parameters(path),
        "security": security(route.access.key),
        "responses": {
            "200": {"description": "Success"},
            "default": {
                "description": "A failure, with its cause and what would work",
                "content": json_content(error_schema),
            },
        },
    });
    if let Some(schema) = route.doc.request_schema {
        operation["requestBody"] = json!({"content": json_content(schema)});
    }
    let success = &mut operation["responses"]["200"];
    if let Some(schema) = route.doc.response_schema {
        success["content"] = json_content(schema);
    }
    if let Some(content_type) = route.doc.other_response_type {
        success["content"][content_type] = json!({});
    }
    operation
}

/// Returns a name such as `get_v2_health_live`.
fn operation_id(method: &str, path: &str) -> String {
    let words = path.split(|letter: char| !letter.is_ascii_alphanumeric());
    let words: Vec<_> = iter::once(method).chain(words).filter(|word| !word.is_empty()).collect();
    words.join("_")
}

fn path_parameters(path: &str) -> Value {
    let names = path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
    let parameters = names.map(|name| {
        let schema = match name {
            "version" => json!({"type": "integer", "minimum": 0}),
            _ => json!({"type": "string"}),
        };
        json!({"name": name, "in": "path", "required": true, "schema": schema})
    });
    parameters.collect()
}

/// Returns the security schemes, any one of which admits a caller.
fn security(key: RequiredKey) -> Value {
    match key {
        RequiredKey::None => json!([]),
        RequiredKey::Either => json!([{"apiKey": []}, {"adminKey": []}]),
        RequiredKey::Inference => json!([{"apiKey": []}]),
        RequiredKey::Admin => json!([{"adminKey": []}]),
    }
}

fn bearer_scheme(flag: &str) -> Value {
    let description = format!("Needed if the server has {flag}");
    json!({"type": "http", "scheme": "bearer", "description": description})
}

fn json_content(schema: &str) -> Value {
    json!({"application/json": {"schema": {"$ref": format!("#/components/schemas/{schema}")}}})
}

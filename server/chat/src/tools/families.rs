//! Each family's format of tool calls, and the texts by which its chat template gives it away.
//!
//! A new format is a constant here, and a row of `SIGNS`.

use super::format::{
    ArgumentSyntax, CallFormat, CallIds, Literal,
    Piece::{self, Either, Gap, Marker, Name, Skippable, Text, Word},
    Placement, Strings, Tags,
};
use crate::harmony;

/// A template has the format of the first row whose texts are all in its source.
const SIGNS: &[(&[&str], &CallFormat)] = &[
    (&harmony::SIGNS, &HARMONY),
    (&["<|tool_call>"], &GEMMA_4),
    (&["<｜tool▁sep｜>", "```json"], &DEEPSEEK_V3),
    (&["<｜tool▁sep｜>"], &DEEPSEEK_V3_1),
    (&["<|tool_call_argument_begin|>"], &KIMI_K2),
    (&["<|tool_call_start|>", r#""'" + arg_value + "'""#], &LFM2_UNESCAPED),
    (&["<|tool_call_start|>", r#"'"' + arg_value + '"'"#], &LFM2_UNESCAPED),
    (&["<|tool_call_start|>"], &LFM2),
    (&["[TOOL_CALLS]", "[ARGS]"], &MISTRAL_ARGS),
    (&["[TOOL_CALLS]"], &MISTRAL),
    (&["<tool_call>", "<arg_key>"], &GLM),
    (&["<tool_call>", "<function="], &QWEN_XML),
    (&["<tool_call>"], &HERMES),
    (&["<|tool_call|>"], &GRANITE_3),
    // LFM2's first templates list the tools, and have no place for a call.
    (&["<|tool_list_start|>"], &LFM2),
    (&["List of tools: [", "<|im_start|>"], &LFM2),
    (&["tool_calls", "\"parameters\":", "ipython"], &LLAMA),
];

/// Recognises a model's format by the source of its chat template.
pub fn of_template(source: &str) -> Option<&'static CallFormat> {
    let has_all = |signs: &[&str]| signs.iter().all(|sign| source.contains(sign));
    SIGNS.iter().find(|(signs, _)| has_all(signs)).map(|&(_, format)| format)
}

const LINE: Piece = Gap("\n");
const SPACE: Piece = Gap(" ");

/// The values that most formats have in most fields.
const USUAL: CallFormat = CallFormat {
    start: &[],
    head: &[],
    arguments: ArgumentSyntax::JsonWithName { key: "arguments" },
    tail: &[],
    separator: None,
    end: &[],
    end_token: None,
    turn_boundary: None,
    placement: Placement::Anywhere,
    ids: CallIds::Random,
    variants: &[],
};

/// `{"name": ..., "arguments": ...}`, which is forced on a model with no format that we know.
pub const PLAIN: CallFormat = CallFormat {
    start: &[Either(&[&[], &[Marker("<|python_tag|>")]])],
    placement: Placement::WholeAnswer,
    ..USUAL
};

/// `{"name": ..., "parameters": ...}`. Llama's template refuses a turn that has two calls.
pub const LLAMA: CallFormat =
    CallFormat { arguments: ArgumentSyntax::JsonWithName { key: "parameters" }, ..PLAIN };

/// `<tool_call>{"name": ..., "arguments": ...}</tool_call>`, as in Qwen 3 and Granite 4 too.
pub const HERMES: CallFormat = CallFormat {
    start: &[Marker("<tool_call>")],
    head: &[LINE],
    tail: &[LINE, Marker("</tool_call>")],
    separator: Some(&[LINE, Marker("<tool_call>")]),
    // Some models end each call with a line break, which must not force them to make another.
    end: &[Either(&[&[], &[LINE]])],
    ..USUAL
};

/// `[{"name": ..., "arguments": ...}, ...]` after some marker.
const JSON_LIST: CallFormat =
    CallFormat { separator: Some(&[Text(","), SPACE]), end: &[Text("]")], ..USUAL };

const MISTRAL_LIST: CallFormat = CallFormat {
    start: &[Marker("[TOOL_CALLS]"), Either(&[&[], &[SPACE]]), Skippable(&[Text("[")])],
    ids: CallIds::Short,
    ..JSON_LIST
};

const MISTRAL_NAMED: CallFormat = CallFormat {
    start: &[Marker("[TOOL_CALLS]")],
    head: &[
        Name,
        Either(&[
            &[],
            &[Marker("[CALL_ID]"), Word { pattern: "[a-zA-Z0-9]{9}", example: "a00000000" }],
        ]),
        Skippable(&[Marker("[ARGS]")]),
    ],
    arguments: ArgumentSyntax::Json,
    separator: Some(&[Marker("[TOOL_CALLS]")]),
    ids: CallIds::Short,
    ..USUAL
};

/// `[TOOL_CALLS][{"name": ..., "arguments": ...}]`
pub const MISTRAL: CallFormat = CallFormat { variants: &[MISTRAL_NAMED], ..MISTRAL_LIST };

/// `[TOOL_CALLS]NAME[ARGS]{...}`
pub const MISTRAL_ARGS: CallFormat = CallFormat { variants: &[MISTRAL_LIST], ..MISTRAL_NAMED };

/// `<|tool_call|>[{"name": ..., "arguments": ...}]`. These models often write the marker without
/// its bars, or leave it out.
pub const GRANITE_3: CallFormat = CallFormat {
    start: &[Marker("<|tool_call|>"), Skippable(&[Text("[")])],
    variants: &[
        CallFormat {
            start: &[Marker("<tool_call>"), Skippable(&[Text("[")])],
            end: &[Text("]"), Marker("</tool_call>")],
            ..JSON_LIST
        },
        CallFormat {
            start: &[Skippable(&[Text("[")])],
            placement: Placement::WholeAnswer,
            ..JSON_LIST
        },
    ],
    ..JSON_LIST
};

const QWEN_FUNCTION: CallFormat = CallFormat {
    head: &[LINE, Text("<function="), Name, Text(">"), LINE],
    arguments: ArgumentSyntax::Tagged(Tags {
        key_open: "<parameter=",
        key_close: ">",
        value_open: None,
        value_close: "</parameter>",
        has_value_on_own_line: true,
    }),
    tail: &[Text("</function>"), LINE, Marker("</tool_call>")],
    ..HERMES
};

/// `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`, with each
/// tag on its own line. Qwen3-Coder sometimes leaves out the first tag.
pub const QWEN_XML: CallFormat = CallFormat {
    variants: &[CallFormat { start: &[], placement: Placement::AnywhereIfKnown, ..QWEN_FUNCTION }],
    ..QWEN_FUNCTION
};

/// `<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`. GLM-4.5 has line
/// breaks between the elements, and GLM-4.7 has none.
pub const GLM: CallFormat = CallFormat {
    head: &[Name, LINE],
    arguments: ArgumentSyntax::Tagged(Tags {
        key_open: "<arg_key>",
        key_close: "</arg_key>",
        value_open: Some("<arg_value>"),
        value_close: "</arg_value>",
        has_value_on_own_line: false,
    }),
    tail: &[Marker("</tool_call>")],
    end_token: Some("<|observation|>"),
    ..HERMES
};

/// `<|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>,KEY:1}<tool_call|>`
pub const GEMMA_4: CallFormat = CallFormat {
    start: &[Marker("<|tool_call>")],
    head: &[Text("call:"), Name],
    arguments: ArgumentSyntax::Literal(Literal {
        open: '{',
        close: '}',
        assign: ':',
        separator: ",",
        strings: Strings::Delimited("<|\"|>"),
    }),
    tail: &[Marker("<tool_call|>")],
    separator: Some(&[Marker("<|tool_call>")]),
    end_token: Some("<|tool_response>"),
    // The template closes a turn that has text beside its calls, and then opens none.
    turn_boundary: Some(["<turn|>\n", "<|turn>model\n"]),
    ..USUAL
};

const CONTENT_TYPE: Piece =
    Either(&[&[Text(" json")], &[SPACE, Marker(harmony::CONSTRAIN), SPACE, Text("json")], &[]]);
const RECIPIENT: Piece = Text(" to=functions.");

/// `<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}<|call|>`. The
/// published template has the recipient before the channel, and the models have it after.
pub const HARMONY: CallFormat = CallFormat {
    head: &[
        Either(&[
            &[RECIPIENT, Name, Marker(harmony::CHANNEL), Text("commentary")],
            &[Marker(harmony::CHANNEL), Text("commentary"), RECIPIENT, Name],
        ]),
        CONTENT_TYPE,
        Marker(harmony::MESSAGE),
    ],
    arguments: ArgumentSyntax::Json,
    end_token: Some(harmony::CALL),
    placement: Placement::OwnMessage,
    ..USUAL
};

const DEEPSEEK_V3_CALL: CallFormat = CallFormat {
    head: &[
        Marker("<｜tool▁call▁begin｜>"),
        Text("function"),
        Marker("<｜tool▁sep｜>"),
        Name,
        LINE,
        Skippable(&[Text("```json")]),
        LINE,
    ],
    arguments: ArgumentSyntax::Json,
    tail: &[LINE, Text("```"), Marker("<｜tool▁call▁end｜>")],
    separator: Some(&[LINE]),
    end: &[Marker("<｜tool▁calls▁end｜>")],
    ..USUAL
};

/// The format of DeepSeek V3 and R1, which has the arguments in a Markdown block.
pub const DEEPSEEK_V3: CallFormat = CallFormat {
    start: &[Marker("<｜tool▁calls▁begin｜>")],
    variants: &[DEEPSEEK_V3_CALL],
    ..DEEPSEEK_V3_CALL
};

const DEEPSEEK_V3_1_CALL: CallFormat = CallFormat {
    head: &[Marker("<｜tool▁call▁begin｜>"), Name, Marker("<｜tool▁sep｜>")],
    tail: &[Marker("<｜tool▁call▁end｜>")],
    separator: Some(&[]),
    ..DEEPSEEK_V3_CALL
};

/// `<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>NAME<｜tool▁sep｜>{...}<｜tool▁call▁end｜><｜tool▁calls▁end｜>`
pub const DEEPSEEK_V3_1: CallFormat =
    CallFormat { start: DEEPSEEK_V3.start, variants: &[DEEPSEEK_V3_1_CALL], ..DEEPSEEK_V3_1_CALL };

const KIMI_K2_CALL: CallFormat = CallFormat {
    head: &[
        Marker("<|tool_call_begin|>"),
        Skippable(&[Text("functions.")]),
        Name,
        Text(":"),
        Word { pattern: "[0-9]{1,6}", example: "0" },
        Marker("<|tool_call_argument_begin|>"),
    ],
    arguments: ArgumentSyntax::Json,
    tail: &[Marker("<|tool_call_end|>")],
    separator: Some(&[]),
    end: &[Marker("<|tool_calls_section_end|>")],
    ids: CallIds::Numbered,
    ..USUAL
};

/// `<|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>{...}<|tool_call_end|>`, in a
/// section.
pub const KIMI_K2: CallFormat = CallFormat {
    start: &[Marker("<|tool_calls_section_begin|>")],
    variants: &[KIMI_K2_CALL],
    ..KIMI_K2_CALL
};

const PYTHON_CALL: Literal =
    Literal { open: '(', close: ')', assign: '=', separator: ", ", strings: Strings::Python };

const LFM2_JSON: CallFormat = CallFormat {
    start: &[Marker("<|tool_call_start|>"), Skippable(&[Text("[")])],
    end: &[Text("]"), Marker("<|tool_call_end|>")],
    ..JSON_LIST
};

/// `<|tool_call_start|>[NAME(KEY='TEXT', KEY=1)]<|tool_call_end|>`. A system message can ask these
/// models for JSON instead.
pub const LFM2: CallFormat = CallFormat {
    head: &[Name],
    arguments: ArgumentSyntax::Literal(PYTHON_CALL),
    variants: &[LFM2_JSON],
    ..LFM2_JSON
};

/// LFM2's format, under a template that puts quotes around a text and escapes nothing in it.
pub const LFM2_UNESCAPED: CallFormat = CallFormat {
    arguments: ArgumentSyntax::Literal(Literal {
        strings: Strings::PythonUnescaped,
        ..PYTHON_CALL
    }),
    ..LFM2
};

/// Returns each format once.
pub fn all() -> Vec<&'static CallFormat> {
    let mut formats = vec![&PLAIN];
    for (_, format) in SIGNS {
        if !formats.contains(format) {
            formats.push(format);
        }
    }
    formats
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_format_is_recognised_by_its_templates_markers() {
        for (source, expected) in [
            ("<tool_call>", Some(&HERMES)),
            ("<tool_call><function=", Some(&QWEN_XML)),
            ("<tool_call><arg_key>", Some(&GLM)),
            ("<|tool_call>", Some(&GEMMA_4)),
            ("<|tool_call|>", Some(&GRANITE_3)),
            ("<|channel|><|message|>", Some(&HARMONY)),
            ("<｜tool▁sep｜>```json", Some(&DEEPSEEK_V3)),
            ("<｜tool▁sep｜>", Some(&DEEPSEEK_V3_1)),
            ("<|tool_call_argument_begin|>", Some(&KIMI_K2)),
            ("<|tool_list_start|>", Some(&LFM2)),
            ("[TOOL_CALLS]", Some(&MISTRAL)),
            ("[TOOL_CALLS] [ARGS]", Some(&MISTRAL_ARGS)),
            (r#"tool_calls "parameters": ipython"#, Some(&LLAMA)),
            ("<function=", None),
            ("tool_calls", None),
        ] {
            assert_eq!(of_template(source), expected, "{source}");
        }
    }
}

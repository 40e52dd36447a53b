//! Reads a tool's JSON schema, to learn what each argument may be.
//!
//! A [`Schema`] is taken apart into its [`Case`]s, in which no `$ref`, `allOf`, `anyOf` or `oneOf`
//! is left to follow. The parser asks those cases for a value's type, and the grammar spells them out.

use despina_tensor::{Error, Quoted, Result};
use serde_json::Value;

/// The steps that the parser may take to find one value's type. It takes any type after those.
const MAX_STEPS_FOR_TYPE: usize = 20_000;

/// The type of a JSON value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum JsonType {
    Null,
    Boolean,
    Integer,
    /// A number that is not an integer.
    Fraction,
    String,
    Array,
    Object,
}

/// The schemas that one value must satisfy together. With none, the value may be anything.
#[derive(Clone)]
pub struct Schema<'a> {
    /// The tool's whole schema, which references point into.
    root: &'a Value,
    parts: Vec<&'a Value>,
}

/// One way to satisfy a [`Schema`]. Only the keywords of its parts that test a value directly count.
pub struct Case<'a>(Schema<'a>);

/// One step from a value to a value inside it.
#[derive(Clone)]
pub enum PathStep {
    Key(String),
    Index(usize),
}

/// What a schema says about the type of a value.
pub struct ValueTypes {
    types: Vec<JsonType>,
    /// The strings that the schema names in `enum` or `const`.
    named_strings: Vec<String>,
}

impl JsonType {
    pub const ALL: [Self; 7] = [
        Self::Null,
        Self::Boolean,
        Self::Integer,
        Self::Fraction,
        Self::String,
        Self::Array,
        Self::Object,
    ];

    pub fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(_) => Self::Boolean,
            Value::Number(number) if number.as_f64().is_some_and(|real| real.fract() != 0.0) => {
                Self::Fraction
            }
            Value::Number(_) => Self::Integer,
            Value::String(_) => Self::String,
            Value::Array(_) => Self::Array,
            Value::Object(_) => Self::Object,
        }
    }

    /// Returns the types that a name in `type` stands for. Tools that were made from Python's or
    /// Google's declarations have those names for them.
    fn named(name: &str) -> &'static [Self] {
        match name.to_ascii_lowercase().as_str() {
            "null" => &[Self::Null],
            "boolean" | "bool" => &[Self::Boolean],
            "integer" | "int" => &[Self::Integer],
            "number" | "float" => &[Self::Integer, Self::Fraction],
            "string" | "str" => &[Self::String],
            "array" | "list" => &[Self::Array],
            "object" | "dict" => &[Self::Object],
            _ => &Self::ALL,
        }
    }
}

impl<'a> Schema<'a> {
    pub fn new(root: &'a Value) -> Self {
        Self { root, parts: vec![root] }
    }

    /// Returns a key that two schemas share only if they are made of the same parts.
    pub fn identity(&self) -> Vec<*const Value> {
        let mut addresses: Vec<_> = self.parts.iter().copied().map(std::ptr::from_ref).collect();
        addresses.sort_unstable();
        addresses.dedup();
        addresses
    }

    /// Returns the cases that some value may satisfy. Their number can grow exponentially with the
    /// schema's size, so each step is taken from `steps_left`.
    pub fn cases(&self, steps_left: &mut usize) -> Result<Vec<Case<'a>>> {
        let mut cases = Vec::new();
        // Each branch has the parts that have been looked into, and those that have not.
        let mut branches = vec![(Vec::<&Value>::new(), self.parts.clone())];
        while let Some((mut seen, mut unseen)) = branches.pop() {
            spend(steps_left, 1 + seen.len())?;
            let Some(part) = unseen.pop() else {
                let case = Case(Self { root: self.root, parts: seen });
                spend(steps_left, case.size())?;
                cases.push(case);
                continue;
            };
            if *part == false {
                continue;
            }
            if !part.is_object() || seen.iter().any(|other| std::ptr::eq(*other, part)) {
                branches.push((seen, unseen));
                continue;
            }
            seen.push(part);
            if let Some(reference) = part["$ref"].as_str() {
                unseen.push(self.resolve(reference)?);
            }
            unseen.extend(part["allOf"].as_array().into_iter().flatten());
            for any in choices(&part["anyOf"]) {
                for one in choices(&part["oneOf"]) {
                    spend(steps_left, 1 + seen.len() + unseen.len())?;
                    let unseen = unseen.iter().copied().chain(any).chain(one).collect();
                    branches.push((seen.clone(), unseen));
                }
            }
        }
        cases.retain(|case| !case.types().is_empty());
        Ok(cases)
    }

    fn resolve(&self, reference: &str) -> Result<&'a Value> {
        let target = reference.strip_prefix('#').and_then(|pointer| self.root.pointer(pointer));
        target.ok_or_else(|| {
            Error::invalid(format!(
                "the $ref {} points to nothing in the schema",
                Quoted(reference)
            ))
        })
    }

    /// Returns the cases of the value at `path`, or none if the schema does not tell.
    fn cases_at(&self, path: &[PathStep]) -> Result<Vec<Case<'a>>> {
        let mut steps_left = MAX_STEPS_FOR_TYPE;
        let mut cases = self.cases(&mut steps_left)?;
        for step in path {
            let mut inner_cases = Vec::new();
            for case in &cases {
                let inner = match step {
                    PathStep::Key(key) if case.allows(JsonType::Object) => case.property(key),
                    PathStep::Index(index) if case.allows(JsonType::Array) => case.item(*index),
                    _ => continue,
                };
                inner_cases.extend(inner.cases(&mut steps_left)?);
            }
            cases = inner_cases;
        }
        // A case that lists a property says more about it than a case that merely allows it.
        if cases.iter().any(|case| !case.0.parts.is_empty()) {
            cases.retain(|case| !case.0.parts.is_empty());
        }
        Ok(cases)
    }

    /// Returns the types of the value at `path`, which are all types if the schema does not tell.
    pub fn types_at(&self, path: &[PathStep]) -> ValueTypes {
        ValueTypes::of(&self.cases_at(path).unwrap_or_default())
    }

    /// Returns the keys that the schema lists for the object at `path`.
    pub fn keys_at(&self, path: &[PathStep]) -> Vec<&'a str> {
        self.cases_at(path).unwrap_or_default().iter().flat_map(Case::keys).collect()
    }
}

/// Returns the schemas of `anyOf` or `oneOf`, or a single `None` if the keyword is absent. The last
/// comes first, since branches are taken from the end of their list.
fn choices(keyword: &Value) -> Vec<Option<&Value>> {
    keyword.as_array().map_or(vec![None], |schemas| schemas.iter().rev().map(Some).collect())
}

/// Takes `count` steps from a budget, and fails once that is used up.
fn spend(steps_left: &mut usize, count: usize) -> Result<()> {
    let too_many = || Error::invalid("its anyOf, oneOf, allOf and $ref make too many cases");
    *steps_left = steps_left.checked_sub(count).ok_or_else(too_many)?;
    Ok(())
}

impl<'a> Case<'a> {
    /// Estimates the steps that going through the case's keys and constants takes.
    fn size(&self) -> usize {
        let lists = self.keyword("enum").filter_map(Value::as_array);
        let comparisons = lists.fold(1, |product: usize, list| product.saturating_mul(list.len()));
        let keys = self.keyword("properties").filter_map(Value::as_object).map(|keys| keys.len());
        comparisons.saturating_add(keys.sum())
    }

    /// Returns the value of `keyword` in each part that has it.
    pub fn keyword(&self, keyword: &str) -> impl Iterator<Item = &'a Value> {
        self.0.parts.iter().filter_map(move |part| part.get(keyword))
    }

    /// Returns the tightest of the bounds on a count, such as `minItems` and `maxItems`.
    pub fn bounds(&self, min: &str, max: &str) -> (u64, Option<u64>) {
        let lowest = self.keyword(min).filter_map(Value::as_u64).max();
        (lowest.unwrap_or(0), self.keyword(max).filter_map(Value::as_u64).min())
    }

    /// Returns whether the keyword `type` allows a type.
    pub fn allows(&self, json_type: JsonType) -> bool {
        let is_meant = |name: &Value| {
            name.as_str().is_none_or(|name| JsonType::named(name).contains(&json_type))
        };
        self.keyword("type").all(|names| match names {
            Value::Array(names) => names.iter().any(is_meant),
            name => is_meant(name),
        })
    }

    /// Returns the only values that are allowed, if the case has `enum` or `const`.
    pub fn constants(&self) -> Option<Vec<&'a Value>> {
        let enums = self.keyword("enum").filter_map(Value::as_array).map(Vec::as_slice);
        let lists: Vec<_> = self.keyword("const").map(std::slice::from_ref).chain(enums).collect();
        let (first, others) = lists.split_first()?;
        let is_allowed = |value: &&Value| {
            self.allows(JsonType::of(value)) && others.iter().all(|list| list.contains(value))
        };
        Some(first.iter().filter(is_allowed).collect())
    }

    /// Returns the types that a value may have.
    pub fn types(&self) -> Vec<JsonType> {
        let constants = self.constants();
        let is_possible = |json_type: &JsonType| match &constants {
            Some(constants) => constants.iter().any(|value| JsonType::of(value) == *json_type),
            None => self.allows(*json_type),
        };
        JsonType::ALL.into_iter().filter(is_possible).collect()
    }

    /// Returns the keys that `properties` lists, perhaps more than once.
    pub fn keys(&self) -> impl Iterator<Item = &'a str> {
        let lists = self.keyword("properties").filter_map(Value::as_object);
        lists.flat_map(|properties| properties.keys().map(String::as_str))
    }

    /// Returns the keys that `required` lists, perhaps more than once.
    pub fn required_keys(&self) -> impl Iterator<Item = &'a str> {
        self.keyword("required").filter_map(Value::as_array).flatten().filter_map(Value::as_str)
    }

    pub fn property(&self, key: &str) -> Schema<'a> {
        self.inner(|part| part["properties"].get(key).or_else(|| additional_properties(part)))
    }

    /// Returns the schema of the properties that are not listed.
    pub fn other_properties(&self) -> Schema<'a> {
        self.inner(additional_properties)
    }

    /// Returns the number of items at the start of an array that have schemas of their own.
    pub fn prefix_length(&self) -> usize {
        let lists = self.keyword("prefixItems").chain(self.keyword("items"));
        lists.filter_map(Value::as_array).map(Vec::len).max().unwrap_or(0)
    }

    pub fn item(&self, index: usize) -> Schema<'a> {
        self.inner(|part| match &part["items"] {
            // Older drafts of JSON Schema have the prefix in `items`.
            Value::Array(prefix) => prefix.get(index).or(part.get("additionalItems")),
            _ => part["prefixItems"].get(index).or(part.get("items")),
        })
    }

    fn inner(&self, select: impl Fn(&'a Value) -> Option<&'a Value>) -> Schema<'a> {
        Schema {
            root: self.0.root,
            parts: self.0.parts.iter().copied().filter_map(select).collect(),
        }
    }
}

/// Returns the schema of a property that `part` does not list. We match no key against a pattern, so
/// `patternProperties` counts only if it has a single schema.
fn additional_properties(part: &Value) -> Option<&Value> {
    match part["patternProperties"].as_object() {
        Some(patterns) => patterns.values().next().filter(|_| patterns.len() == 1),
        None => part.get("additionalProperties"),
    }
}

impl ValueTypes {
    /// Returns the types that any of the cases allows, or all types if there is no case.
    pub fn of(cases: &[Case<'_>]) -> Self {
        let mut types: Vec<_> = cases.iter().flat_map(Case::types).collect();
        if cases.is_empty() {
            types = JsonType::ALL.into();
        }
        let constants = cases.iter().filter_map(Case::constants).flatten();
        let named_strings = constants.filter_map(Value::as_str).map(str::to_owned).collect();
        Self { types, named_strings }
    }

    pub fn allows(&self, json_type: JsonType) -> bool {
        self.types.contains(&json_type)
    }

    pub fn names_string(&self, text: &str) -> bool {
        self.named_strings.iter().any(|named| named == text)
    }
}

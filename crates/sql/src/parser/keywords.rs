//! PostgreSQL's classes of keywords, and the few that sqlparser is allowed to see.

use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::Token;

/// Never a name unless quoted. Like all these lists, it is sorted.
#[rustfmt::skip]
const RESERVED: &[&str] = &[
    "all", "analyse", "analyze", "and", "any", "array", "as", "asc", "asymmetric", "both", "case",
    "cast", "check", "collate", "column", "constraint", "create", "current_catalog",
    "current_date", "current_role", "current_time", "current_timestamp", "current_user",
    "default", "deferrable", "desc", "distinct", "do", "else", "end", "except", "false", "fetch",
    "for", "foreign", "from", "grant", "group", "having", "in", "initially", "intersect", "into",
    "lateral", "leading", "limit", "localtime", "localtimestamp", "not", "null", "offset", "on",
    "only", "or", "order", "placing", "primary", "references", "returning", "select",
    "session_user", "some", "symmetric", "system_user", "table", "then", "to", "trailing", "true",
    "union", "unique", "user", "using", "variadic", "when", "where", "window", "with",
];

/// May name a function or a type, but not a column or a table.
#[rustfmt::skip]
const FUNCTION_ONLY: &[&str] = &[
    "authorization", "binary", "collation", "concurrently", "cross", "current_schema", "freeze",
    "full", "ilike", "inner", "is", "isnull", "join", "left", "like", "natural", "notnull",
    "outer", "overlaps", "right", "similar", "tablesample", "verbose",
];

/// May name a column or a table, but not a function or a type.
#[rustfmt::skip]
const COLUMN_ONLY: &[&str] = &[
    "between", "bigint", "bit", "boolean", "char", "character", "coalesce", "dec", "decimal",
    "exists", "extract", "float", "greatest", "grouping", "inout", "int", "integer", "interval",
    "json", "json_array", "json_arrayagg", "json_exists", "json_object", "json_objectagg",
    "json_query", "json_scalar", "json_serialize", "json_table", "json_value", "least",
    "merge_action", "national", "nchar", "none", "normalize", "nullif", "numeric", "out",
    "overlay", "position", "precision", "real", "row", "setof", "smallint", "substring", "time",
    "timestamp", "treat", "trim", "values", "varchar", "xmlattributes", "xmlconcat", "xmlelement",
    "xmlexists", "xmlforest", "xmlnamespaces", "xmlparse", "xmlpi", "xmlroot", "xmlserialize",
    "xmltable",
];

/// Can label a result column only after `AS`.
#[rustfmt::skip]
const NEEDS_AS: &[&str] = &[
    "array", "as", "char", "character", "create", "day", "except", "fetch", "filter", "for",
    "from", "grant", "group", "having", "hour", "intersect", "into", "isnull", "limit", "minute",
    "month", "notnull", "offset", "on", "order", "over", "overlaps", "precision", "returning",
    "second", "to", "union", "varying", "where", "window", "with", "within", "without", "year",
];

/// To sqlparser every other word is a plain name, which shuts out the syntax of other dialects.
#[rustfmt::skip]
const QUERY_GRAMMAR: &[&str] = &[
    "all", "and", "as", "asc", "at", "between", "both", "by", "collate", "conflict", "constraint",
    "cross", "current", "default", "delete", "desc", "distinct", "do", "else", "end", "escape",
    "except", "false", "fetch", "filter", "first", "following", "for", "from", "full", "group",
    "groups", "having", "ilike", "in", "inner", "insert", "intersect", "into", "is", "join",
    "last", "lateral", "leading", "left", "like", "limit", "materialized", "natural", "next",
    "not", "nothing", "notnull", "null", "nulls", "of", "offset", "on", "only", "or", "order",
    "ordinality", "outer", "over", "overlaps", "overriding", "partition", "placing", "preceding",
    "range", "recursive", "returning", "right", "row", "rows", "select", "set", "similar",
    "system", "table", "then", "ties", "time", "to", "trailing", "true", "unbounded", "union",
    "unknown", "update", "user", "using", "value", "values", "when", "where", "window", "with",
    "within", "zone",
];

fn listed(list: &[&str], word: &str) -> bool {
    list.binary_search(&word).is_ok()
}

pub(super) fn can_name_column(word: &str) -> bool {
    !listed(RESERVED, word) && !listed(FUNCTION_ONLY, word)
}

pub(super) fn can_name_function(word: &str) -> bool {
    !listed(RESERVED, word)
}

pub(super) fn can_name_type(word: &str) -> bool {
    !listed(RESERVED, word) && !listed(COLUMN_ONLY, word)
}

pub(super) fn is_bare_label(word: &str) -> bool {
    !listed(NEEDS_AS, word)
}

pub(super) fn for_sqlparser(word: &str) -> Keyword {
    match listed(QUERY_GRAMMAR, word).then(|| Token::make_keyword(word)) {
        Some(Token::Word(word)) => word.keyword,
        _ => Keyword::NoKeyword,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_can_be_searched() {
        for list in [
            RESERVED,
            FUNCTION_ONLY,
            COLUMN_ONLY,
            NEEDS_AS,
            QUERY_GRAMMAR,
        ] {
            assert!(list.is_sorted());
        }
        for word in QUERY_GRAMMAR {
            assert_ne!(for_sqlparser(word), Keyword::NoKeyword, "{word}");
        }
    }
}

//! The kinds of values that are generated, and the expressions that give each.
//!
//! Whether a server meets an error depends on its plan, so these expressions never fail: arithmetic
//! works on tame domains such as `small`, or widens first. The ones that may fail are in [`RISKY`].
//! Floats that are summed are multiples of a quarter, so that the order of addition does not matter.
//!
//! In a template, `{name}` is an expression of that domain, `{T}` one of the template's own domain,
//! `{A}` one of some domain that is the same throughout, and `{1}` repeats the first operand.

#[derive(Debug, PartialEq)]
pub struct Domain {
    pub name: &'static str,
    pub sql_type: &'static str,
    /// Separated by `|`.
    pub values: &'static str,
    /// Whether it has equal values that are written differently.
    pub loose: bool,
    /// Separated by `;`.
    pub templates: &'static str,
}

pub fn domain(name: &str) -> &'static Domain {
    let found = DOMAINS.iter().find(|domain| domain.name == name);
    found.unwrap_or_else(|| panic!("no domain {name}"))
}

const fn plain(name: &'static str, sql_type: &'static str, values: &'static str) -> Domain {
    Domain {
        name,
        sql_type,
        values,
        loose: false,
        templates: "",
    }
}

impl Domain {
    const fn loose(self) -> Self {
        Self {
            loose: true,
            ..self
        }
    }

    const fn with(self, templates: &'static str) -> Self {
        Self { templates, ..self }
    }
}

/// For any domain.
pub const GENERIC: &str = "\
    coalesce({T}, {T}); CASE WHEN {bool} THEN {T} ELSE {T} END; CASE WHEN {bool} THEN {T} END; \
    CASE {small} WHEN 1 THEN {T} WHEN {small} THEN {T} ELSE {T} END; nullif({T}, {T}); \
    greatest({T}, {T}); least({T}, {T}, {T})";

pub const DOMAINS: &[Domain] = &[
    plain("bool", "boolean", "t|f").with(
        "({bool} AND {bool}); ({bool} OR {bool}); ({bool} OR {bool}); (NOT {bool}); \
         ({A} = {A}); ({A} <> {A}); ({A} < {A}); ({A} <= {A}); ({A} > {A}); ({A} >= {A}); \
         ({A} IS NULL); ({A} IS NOT NULL); ({A} IS DISTINCT FROM {A}); ({bool} IS NOT TRUE); \
         ({A} BETWEEN {A} AND {A}); ({A} IN ({A}, {A}, {A})); ({A} NOT IN ({A}, {A})); \
         (({A}, {small}) < ({A}, {small})); ({int2} <= {int8}); ({int4} > {money}); \
         ({money} <= {numeric}); ({float} < {money}); ({real} >= {double}); ({char} = {varchar}); \
         ({char} < {text}); ({date} <= {timestamp}); ({day} > {timestamptz}); \
         ({text} LIKE 'a%'); ({text} LIKE '%b'); ({text} NOT LIKE '%l%o%'); ({varchar} LIKE '_b%'); \
         ({char} LIKE 'ab%'); ({char} LIKE '%b'); ({text} ILIKE '%AB%'); ({text} ~ '^[a-h].*[lo]'); \
         ({text} SIMILAR TO '(a|h)%'); starts_with({text}, {text}); isfinite({date}); \
         ({small} = ANY ({ints})); ({small} <> ALL ({ints})); ({ints} @> {ints}); ({texts} && {texts})",
    ),
    plain("small", "integer", "0|1|1|2|2|3|4|5|6|7|-1|-3|12").with(
        "({small} + {small}); ({small} - {small}); ({small} * {small} % 17); (- {small}); \
         ({small} / nullif({small}, 0)); abs({small}); ({int4} % 5); ({int8} % 7)::integer; \
         ({small} & 6); length({text}); length({char}); octet_length({bytea}); {bool}::integer; \
         position('b' IN {text}); cardinality({ints}); array_length({texts}, 1); ({ints})[{small}]; \
         array_position({texts}, {text}); extract(month FROM {date})::integer; \
         date_part('hour', {timestamptz})::integer; (({day} - {day}) % 30)",
    ),
    plain("int2", "smallint", "0|1|-1|2|7|100|32767|-32768").with("({small} % 100)::smallint"),
    plain("int4", "integer", "0|1|-1|2|7|65536|1000000|2147483647|-2147483648")
        .with("({int4} / 3); ({int2} * 1000); ({int4} # {small}); ({int2} + {small}); ascii({text})"),
    plain("int8", "bigint", "0|1|-1|2|7|4294967296|9223372036854775807|-9223372036854775808").with(
        "({int8} / 2); ({int4}::bigint * {int4}); ({int4}::bigint - {int2}); {small}::bigint",
    ),
    plain("real", "real", "0|-0|0.1|1|-2.5|3e38|1e-40|NaN|Infinity|-Infinity")
        .loose()
        .with("(- {real}); abs({real}); {int4}::real"),
    plain("float", "double precision", "0|-0|0.25|0.5|1|1.5|2.5|-2.5|7|-7.75|100|NaN|Infinity")
        .loose()
        .with(
            "({float} + {float}); ({float} - {small}); ({float} * {small}); round({float}); \
             floor({float}); sign({float}); {int2}::double precision; date_part('dow', {date})",
        ),
    plain("double", "double precision", "0|-0|0.1|1|1e15|-1e-7|1e308|5e-324|NaN|-Infinity")
        .loose()
        .with(
            "({float} / nullif({small}, 0)); sqrt(abs({double})); ceil({double}); \
             {real}::double precision; {money}::double precision; {int8}::double precision; \
             ln(abs({small}) + 1); power({small}, 2); date_part('epoch', {interval})",
        ),
    plain("money", "numeric(10,2)", "0|1|1.5|2|7|-2.5|0.05|19.99|100|12345.67|99999999.99").loose().with(
        "({money} + {money}); ({money} - {small}); ({money} * (1 - {money})); ({money} * 0.5); \
         (- {money}); round({money}, 1); trunc({money}); {int4}::numeric(12,2); abs({money})",
    ),
    plain("wide", "numeric(38,6)", "0|1|-0.000001|7.5|99999999999999999999999999999999.999999|NaN")
        .loose()
        .with("({wide} + {money}); ({wide} * {int8}); ({wide} - {wide})"),
    plain(
        "numeric",
        "numeric",
        "0|1|1.0|1.00|7|-2.50|0.001|1e-20|123456789012345678901234567890123456789012.5|NaN|Infinity",
    )
    .loose()
    .with(
        "({numeric} + {int8}); ({numeric} * {money}); ({numeric} / nullif({money}, 0)); \
         ({money} / nullif({small}, 0)); ({numeric} % 3); round({numeric}, {small} % 5); \
         ceil({numeric}); sqrt(abs({money})); {float}::numeric; extract(year FROM {date}); \
         extract(epoch FROM {moment}); extract(second FROM {timestamptz}); extract(day FROM {interval})",
    ),
    plain("text", "text", "|a|ab|ab |AB|abc|b|héllo|hello world, at length|12|a_b%c|it's|a\\b|NULL|日本語").with(
        "({text} || {text}); ({text} || {small}); upper({text}); lower({varchar}); initcap({text}); \
         substr({text}, {small}, 3); substring({char} FROM 1 FOR 2); left({text}, {small}); \
         right({text}, 2); trim({text}); trim(LEADING 'a' FROM {text}); replace({text}, 'l', {text}); \
         reverse({text}); lpad({text}, {small} % 9, '*'); split_part({text}, ' ', 2); md5({text}); \
         concat({A}, '|', {A}); concat_ws(',', {text}, {money}); format('%s: %L', {small}, {text}); \
         {A}::text; {char}::text; {varchar}::text; regexp_replace({text}, '[aeiou]', '_', 'g'); \
         encode({bytea}, 'hex'); array_to_string({ints}, '-', '?'); ({texts})[1]; \
         to_char({timestamptz}, 'YYYY-MM-DD HH24:MI Dy'); to_char({money}, 'FM999G990D00')",
    ),
    plain("varchar", "varchar(8)", "|a|ab|ab |Zebra|héllo|12").with("{text}::varchar(8)"),
    plain("char", "char(4)", "|a|ab|abcd|é|12| b").with("{text}::char(4)"),
    plain("bytea", "bytea", "|\\x00|\\x0000|\\xff|ab|\\xdeadbeefdeadbeefdeadbeefdeadbeef")
        .with("({bytea} || {bytea}); substr({bytea}, 2, 3); sha256({bytea})"),
    plain("day", "date", "2024-02-29|2024-03-10|2024-01-31|2023-12-31|2021-01-03|1999-12-31").with(
        "({day} + {small}); ({day} - {small}); {moment}::date; make_date(2020, 2, abs({small} % 28) + 1)",
    ),
    plain("date", "date", "2024-02-29|2000-01-01|1969-12-31|9999-12-31|0044-03-15 BC|infinity|-infinity")
        .with("({date} + {small}); {day}; {timestamp}::date; {timestamptz}::date"),
    plain(
        "moment",
        "timestamp",
        "2024-03-10 02:30|2024-11-03 01:30|2024-01-31 23:59:59.999999|2024-02-29|1999-12-31 12:00:00.5",
    )
    .with(
        "({moment} + {interval}); ({day} - {interval}); date_trunc('week', {moment}); \
         {day}::timestamp; {moment}::timestamp(0); date_bin('15 minutes', {moment}, '2001-01-01')",
    ),
    plain(
        "timestamp",
        "timestamp",
        "2024-02-29|1969-12-31 23:59:59.5|2500-07-04|0044-03-15 12:00 BC|infinity|-infinity",
    )
    .with(
        "({timestamp} + {interval}); date_trunc('month', {timestamp}); {moment}; \
         ({timestamptz} AT TIME ZONE 'Europe/Paris'); {timestamptz}::timestamp",
    ),
    plain(
        "timestamptz",
        "timestamptz",
        "2024-03-09 17:00+00|2024-11-03 05:30+00|2024-11-03 06:30+00|1969-12-31 23:59:59.5+00|infinity",
    )
    .with(
        "({timestamptz} + {interval}); date_trunc('day', {timestamptz}); {moment}::timestamptz; \
         ({moment} AT TIME ZONE 'America/New_York'); date_trunc('quarter', {day})",
    ),
    plain("interval", "interval", "0|1 day|24 hours|1 mon|30 days|90 min|-1 year 2 mons -3 days 04:05:06.5")
        .loose()
        .with(
            "({interval} + {interval}); (- {interval}); ({interval} * ({small} % 3)); ({interval} / 2); \
             ({moment} - {moment}); age({moment}, {moment}); justify_interval({interval})",
        ),
    plain("ints", "integer[]", "{}|{1}|{1,2,3}|{3,1}|{1,NULL}|{NULL}|[0:1]={2,7}").with(
        "ARRAY[{small}, {small}]; ({ints} || {small}); ({ints} || {ints}); ({ints})[2:3]; \
         array_remove({ints}, {small})",
    ),
    plain("texts", "text[]", r#"{}|{a}|{a,ab}|{"a b",NULL,""}|{"NULL","é\"}"}"#)
        .with("ARRAY[{text}, {text}]; string_to_array({text}, 'l'); array_append({texts}, {text})"),
    plain("bools", "boolean[]", "{}|{t,f}|{{t},{NULL}}"),
    plain("int2s", "smallint[]", "{}|{-32768,1}|{{1,2},{3,4}}"),
    plain("int8s", "bigint[]", "{}|{9223372036854775807,NULL}"),
    plain("reals", "real[]", "{}|{0.1,NaN}"),
    plain("doubles", "double precision[]", "{}|{0.1,-Infinity}|{NaN}"),
    plain("moneys", "numeric(6,2)[]", "{}|{1.005,NaN}|{7}"),
    plain("varchars", "varchar(3)[]", "{}|{abc,\"a \"}"),
    plain("chars", "char(2)[]", "{}|{a,bc}"),
    plain("byteas", "bytea[]", r#"{}|{"\\x00ff",ab}"#),
    plain("dates", "date[]", "{}|{2024-02-29,infinity}"),
    plain("timestamps", "timestamp[]", "{}|{\"2024-02-29 01:02:03.5\"}"),
    plain("timestamptzs", "timestamptz[]", "{}|{\"2024-11-03 05:30+00\",NULL}"),
    plain("intervals", "interval[]", "{}|{\"1 day\",\"-1 mon 02:00\"}"),
];

/// These may fail. Each is the domain of a column, and an expression over it, which stands for `@`.
pub const RISKY: &[(&str, &str)] = &[
    ("int2", "@ + {int2}; @ * @; - @; @ / {small}"),
    (
        "int4",
        "@ + {small}; @ * {int2}; @ - {int4}; abs(@); @ / {small}; @::smallint; @::numeric(5,1)",
    ),
    (
        "int8",
        "@ + {int4}; @ * {small}; @ % {small}; - @; @::integer",
    ),
    (
        "small",
        "100 / @; ln(@); sqrt(@); @ * 300000000; substr('abc', 1, @); make_date(2024, @, 30)",
    ),
    ("real", "@ * @; @ + {real}; @::integer; @::numeric"),
    (
        "double",
        "@ * {double}; @ / {float}; @ + @; @::real; @::bigint",
    ),
    (
        "money",
        "@ / {money}; (@ * 10)::numeric(10,2); @::smallint; @ % {small}",
    ),
    ("numeric", "@::integer; @::numeric(10,3); 1 / @"),
    ("text", "@::integer; @::numeric; @::date"),
    ("date", "@ - {day}; @ + {int4}"),
];

/// By the domain of the result. Each can also be a window function.
pub const AGGREGATES: &[(&str, &str)] = &[
    (
        "int8",
        "count(*); count(*); count({A}); sum({small}); sum({int2}); sum({int4})",
    ),
    (
        "numeric",
        "sum({int8}); sum({money}); sum({wide}); sum({numeric}); avg({small}); avg({int8})",
    ),
    (
        "numeric",
        "avg({money}); avg({numeric}); var_samp({small}); stddev_pop({money}); stddev({int4})",
    ),
    ("double", "sum({float}); avg({float})"),
    ("interval", "sum({interval}); avg({interval})"),
    ("bool", "bool_and({bool}); bool_or({bool})"),
    ("int4", "bit_or({int4}); min({int4}); max({small})"),
    ("text", "min({text}); max({varchar})"),
    ("date", "min({date}); max({day})"),
    ("timestamptz", "max({timestamptz})"),
    ("ints", "min({ints})"),
];

/// These choose one of several equal values.
pub const CHOOSING_AGGREGATES: &str = "\
    min({numeric}); max({money}); max({wide}); min({real}); max({double}); min({interval}); \
    max({char}); max({int8}); min({timestamp})";

/// These have no window form.
pub const SORTING_AGGREGATES: &str = "\
    count(DISTINCT {A}); count(DISTINCT {small}); sum(DISTINCT {int4}); avg(DISTINCT {small}); \
    string_agg({text}, ',' ORDER BY {1}); array_agg({small} ORDER BY {1} DESC); \
    array_agg(DISTINCT {day}); percentile_cont(0.25) WITHIN GROUP (ORDER BY {small}); \
    mode() WITHIN GROUP (ORDER BY {text})";

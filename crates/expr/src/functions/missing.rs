//! What PostgreSQL has and we lack, so that a call is refused as unsupported and not as a mistake.

const FUNCTION_PREFIXES: &[&str] = &[
    "pg_",
    "json_",
    "jsonb_",
    "ts_",
    "tsvector_",
    "xml",
    "has_",
    "lo_",
    "txid_",
    "inet_",
    "range_",
    "enum_",
    "uuid",
    "to_reg",
];

const FUNCTIONS: &str = "\
    abbrev acldefault aclexplode acosd area array_sample array_shuffle array_to_json \
    array_to_tsvector asind atan2d atand bound_box box broadcast center circle col_description \
    convert cosd cotd crc32 crc32c current_query current_time datemultirange \
    daterange diagonal diameter erf erfc family gamma gen_random_uuid \
    getdatabaseencoding height host hostmask hashtext hashtextextended int4multirange int4range \
    int8multirange int8range is_normalized isclosed isempty isopen json jsonb lgamma line localtime \
    lower_inc lower_inf lseg make_time masklen multirange mxid_age netmask network normalize \
    npoints nummultirange numnode numrange obj_description parse_ident path pclose phraseto_tsquery \
    plainto_tsquery point polygon popen query_to_xml querytree radius random_normal \
    row_security_active row_to_json set_masklen setseed setweight shobj_description sind \
    slope strip system_user table_to_xml tand timeofday to_ascii to_json to_jsonb to_tsquery \
    to_tsvector tsmultirange tsrange tstzmultirange tstzrange unicode_assigned unicode_version \
    unistr upper_inc upper_inf websearch_to_tsquery width xpath xpath_exists";

const OPERATORS: &str = "-> ->> #> #>> #- ? ?| ?& @@ @? <-> -|- &< &> <<= >>= ~<~ ~<=~ ~>~ ~>=~";

pub fn is_function(name: &str) -> bool {
    FUNCTION_PREFIXES
        .iter()
        .any(|prefix| name.starts_with(prefix))
        || FUNCTIONS.split(' ').any(|known| known == name)
}

pub fn is_operator(symbol: &str) -> bool {
    OPERATORS.split(' ').any(|known| known == symbol)
}

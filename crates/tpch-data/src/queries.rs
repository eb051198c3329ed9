//! TPC-H's query templates, filled in with the standard's validation parameters.

use tpchgen::q_and_a::queries;

/// The statements of query `number`, from 1 to 22.
pub fn text(number: i32, scale: f64) -> Option<String> {
    let mut text = queries::query(number)?.replace(":s", "0");
    let stock_fraction = format!("{:.10}", 0.0001 / scale);
    let parameters: &[&str] = match number {
        1 => &["90"],
        2 => &["15", "BRASS", "EUROPE"],
        3 => &["BUILDING", "1995-03-15"],
        4 => &["1993-07-01"],
        5 => &["ASIA", "1994-01-01"],
        6 => &["1994-01-01", "0.06", "24"],
        7 => &["FRANCE", "GERMANY"],
        8 => &["BRAZIL", "AMERICA", "ECONOMY ANODIZED STEEL"],
        9 => &["green"],
        10 => &["1993-10-01"],
        11 => &["GERMANY", &stock_fraction],
        12 => &["MAIL", "SHIP", "1994-01-01"],
        13 => &["special", "requests"],
        14 => &["1995-09-01"],
        15 => &["1996-01-01"],
        16 => &[
            "Brand#45",
            "MEDIUM POLISHED",
            "49",
            "14",
            "23",
            "45",
            "19",
            "3",
            "36",
            "9",
        ],
        17 => &["Brand#23", "MED BOX"],
        18 => &["300"],
        19 => &["Brand#12", "Brand#23", "Brand#34", "1", "10", "20"],
        20 => &["forest", "1994-01-01", "CANADA"],
        21 => &["SAUDI ARABIA"],
        _ => &["13", "31", "23", "29", "30", "18", "17"],
    };
    // Backwards, so that `:1` does not match the start of `:10`.
    for (index, parameter) in parameters.iter().enumerate().rev() {
        text = text.replace(&format!(":{}", index + 1), parameter);
    }
    // The standard gives these row limits in prose.
    let limit = match number {
        2 | 18 | 21 => 100,
        3 => 10,
        10 => 20,
        _ => return Some(text),
    };
    Some(format!("{}\nlimit {limit};", text.trim_end_matches(';')))
}

#[cfg(test)]
mod tests {
    use super::text;

    #[test]
    fn every_parameter_is_filled_in() {
        for number in 1..=22 {
            assert!(!text(number, 1.0).unwrap().contains(':'), "query {number}");
        }
        assert!(text(16, 1.0).unwrap().contains("3, 36, 9)"));
        assert!(text(3, 1.0).unwrap().ends_with("o_orderdate\nlimit 10;"));
        assert_eq!(text(23, 1.0), None);
    }
}

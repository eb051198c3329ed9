//! Writes TPC-H's tables as CSV, with its queries and their scale-1 answers, for `benches/tpch.py`.

mod queries;

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::Parser;
use tpchgen::csv::{
    CustomerCsv, LineItemCsv, NationCsv, OrderCsv, PartCsv, PartSuppCsv, RegionCsv, SupplierCsv,
};
use tpchgen::generators::{
    CustomerGenerator, LineItemGenerator, NationGenerator, OrderGenerator, PartGenerator,
    PartSuppGenerator, RegionGenerator, SupplierGenerator,
};
use tpchgen::q_and_a::answers_sf1;

/// Write TPC-H's tables (TABLE.csv), queries (qNN.sql) and, at scale 1, answers (qNN.answer).
#[derive(Parser)]
struct Arguments {
    directory: PathBuf,
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
}

fn main() -> anyhow::Result<()> {
    let Arguments { directory, scale } = Arguments::parse();
    anyhow::ensure!(
        (0.01..=1000.0).contains(&scale),
        "--scale must be between 0.01 and 1000"
    );
    fs::create_dir_all(&directory)?;
    for number in 1..=22 {
        let query = queries::text(number, scale).context("tpchgen lacks a query")?;
        fs::write(directory.join(format!("q{number:02}.sql")), query)?;
        if scale == 1.0 {
            let answer = answers_sf1::answer(number).context("tpchgen lacks an answer")?;
            fs::write(directory.join(format!("q{number:02}.answer")), answer)?;
        }
    }

    macro_rules! write_tables {
        ($($name:literal: $generator:ident as $csv:ident,)*) => {$(
            let rows = $generator::new(scale, 1, 1).iter().map($csv::new);
            write_lines(&directory.join(concat!($name, ".csv")), rows)
                .context(concat!("could not write table ", $name))?;
        )*};
    }
    write_tables! {
        "region": RegionGenerator as RegionCsv,
        "nation": NationGenerator as NationCsv,
        "supplier": SupplierGenerator as SupplierCsv,
        "customer": CustomerGenerator as CustomerCsv,
        "part": PartGenerator as PartCsv,
        "partsupp": PartSuppGenerator as PartSuppCsv,
        "orders": OrderGenerator as OrderCsv,
        "lineitem": LineItemGenerator as LineItemCsv,
    }
    Ok(())
}

fn write_lines(path: &Path, lines: impl Iterator<Item = impl Display>) -> io::Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    for line in lines {
        writeln!(file, "{line}")?;
    }
    file.flush()
}

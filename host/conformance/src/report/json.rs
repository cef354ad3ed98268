//! A report as JSON.

use serde_json::{Value, json};

use super::{CaseReport, Failure, Outcome, Report, Tally};

impl Report {
    /// What `plugbay check --json` prints.
    pub fn to_json(&self) -> String {
        let Tally { passed, failed, skipped } = Tally::of(&self.cases);
        let report = json!({
            "plugin": {"path": self.path.to_string_lossy(), "name": self.name, "version": self.version},
            "ok": self.passed(),
            "passed": passed,
            "failed": failed,
            "skipped": skipped,
            "seed": self.seed,
            "seconds": self.duration.as_secs_f64(),
            "cases": self.cases.iter().map(case).collect::<Value>(),
            "advice": self.advice,
        });
        format!("{report:#}")
    }
}

fn case(CaseReport { name, outcome, duration }: &CaseReport) -> Value {
    let seconds = duration.as_secs_f64();
    match outcome {
        Outcome::Passed => json!({"name": name, "status": "passed", "seconds": seconds}),
        Outcome::Skipped(reason) => {
            json!({"name": name, "status": "skipped", "seconds": seconds, "reason": reason})
        }
        Outcome::Failed(Failure { expected, happened, output, rerun }) => json!({
            "name": name,
            "status": "failed",
            "seconds": seconds,
            "expected": expected,
            "happened": happened,
            "output": output,
            "rerun": rerun,
        }),
    }
}

//! A report as JUnit XML.

use super::text::printable;
use super::{NOTHING_CHECKED, Outcome, Report, Tally};

impl Report {
    /// What `plugbay check --junit` writes.
    pub fn to_junit(&self) -> String {
        let failure = |message: &str, details: &str| {
            let message = escape(message).replace('\n', "&#10;");
            format!("<failure message=\"{message}\">{}</failure>", escape(details))
        };
        let element = |class: &str, name: &str, seconds: f64, inside: &str| {
            let (class, name) = (escape(class), escape(name));
            format!(
                "    <testcase classname=\"{class}\" name=\"{name}\" time=\"{seconds:.3}\">\
                 {inside}</testcase>\n"
            )
        };
        let Tally { passed, mut failed, skipped } = Tally::of(&self.cases);
        let mut cases = String::new();
        for case in &self.cases {
            let inside = match &case.outcome {
                Outcome::Passed => String::new(),
                Outcome::Failed(why) => failure(&why.happened, &why.to_string()),
                Outcome::Skipped(reason) => format!("<skipped message=\"{}\"/>", escape(reason)),
            };
            cases += &element(case.group(), &case.name, case.duration.as_secs_f64(), &inside);
        }
        // A CI system that reads only this file must not show such a check as green.
        if self.checked_nothing() {
            cases += &element("plugin", "plugin/has-cases", 0.0, &failure(NOTHING_CHECKED, ""));
            failed += 1;
        }
        let (tests, seconds) = (passed + failed + skipped, self.duration.as_secs_f64());
        let path = self.path.to_string_lossy();
        let name = escape(if self.name.is_empty() { &path } else { &self.name });
        format!(
            "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n  \
             <testsuite name=\"{name}\" tests=\"{tests}\" failures=\"{failed}\" errors=\"0\" \
             skipped=\"{skipped}\" time=\"{seconds:.3}\">\n{cases}  </testsuite>\n</testsuites>\n"
        )
    }
}

fn escape(text: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;")];
    entities.iter().fold(printable(text), |text, &(plain, entity)| text.replace(plain, entity))
}

//! Reading the XML of the stores' replies.

use plugbay_api::{Code, Error, Result};
use roxmltree::{Document, Node};

/// Parses a reply whose root must be `root`, so that some other server's page is never taken for an
/// empty answer.
pub fn parse<'a>(reply: &'a [u8], root: &str) -> Result<Document<'a>> {
    // S3 sends spaces while it works, even before the declaration.
    let text = str::from_utf8(reply).unwrap_or_default().trim_start();
    let document = Document::parse(text).ok().filter(|it| it.root_element().has_tag_name(root));
    document.ok_or_else(|| unexpected(root))
}

pub fn unexpected(wanted: &str) -> Error {
    Error::new(Code::Unknown, format!("the server's reply has no {wanted}; check the endpoint"))
}

pub fn children<'a, 'i>(node: Node<'a, 'i>, name: &str) -> impl Iterator<Item = Node<'a, 'i>> {
    node.children().filter(move |child| child.has_tag_name(name))
}

/// The text of the first child called `name`, or else nothing.
pub fn text<'a>(node: Node<'a, '_>, name: &str) -> &'a str {
    children(node, name).next().and_then(|child| child.text()).unwrap_or_default()
}

/// `<name>text</name>`, with the text escaped.
pub fn element(name: &str, text: &str) -> String {
    let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    format!("<{name}>{text}</{name}>")
}

//! `plugbay plugins`, and the reasons that other commands give for a missing scheme.

use serde_json::Value;

use crate::shell::Shell;

const FOLDER: &str = "mkdir p; cp $POSIX p/a.so; cp $POSIX p/b.so; echo text > p/c.so";

#[test]
fn the_listing_says_what_loaded_from_where_and_why_the_rest_did_not() {
    let listing = Shell::after(FOLDER).ok("PLUGBAY_PLUGIN_PATH=p plugbay plugins");
    for words in [
        "from       p/a.so (search-path)",
        "scheme     file:// read, list,",
        "devices    cpu",
        "MatMul",
        "duplicate  p/b.so (search-path): the same bytes as p/a.so",
        "refused    p/c.so (search-path): ",
        "linked in: the name posix went to p/a.so",
    ] {
        assert!(listing.contains(words), "no {words:?} in:\n{listing}");
    }
}

#[test]
fn the_json_has_one_object_for_each_plugin_in_order_of_precedence() {
    let text = Shell::after(FOLDER).ok("PLUGBAY_PLUGIN_PATH=p plugbay plugins --json");
    let plugins: Vec<Value> = serde_json::from_str(&text).unwrap();
    for (plugin, (path, status)) in
        plugins.iter().zip([("p/a.so", "loaded"), ("p/b.so", "duplicate"), ("p/c.so", "refused")])
    {
        assert_eq!([&plugin["path"], &plugin["status"]], [path, status]);
    }
    assert_eq!([&plugins[0]["name"], &plugins[0]["schemes"][0]["name"]], ["posix", "file"]);
    let cpu = plugins.iter().find(|plugin| plugin["name"] == "cpu").unwrap();
    let mut kernels = cpu["kernels"].as_array().unwrap().iter();
    assert!(kernels.any(|kernel| kernel["op"] == "MatMul" && kernel["device_kind"] == "cpu"));
}

#[test]
fn an_unknown_scheme_lists_the_known_ones_and_the_refused_plugins() {
    let line = "PLUGBAY_PLUGIN_PATH=p plugbay fs ls nosuch://b/x";
    let said = Shell::after(FOLDER).fails(line, 1, "no loaded plugin serves nosuch://");
    assert!(said.contains("schemes are: az, file, grpc, gs, http, https, s3"), "{said}");
    assert!(said.contains("not loaded: p/c.so"), "{said}");
}

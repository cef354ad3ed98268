//! Devices that are not this process's own: a connector's, and an isolated plugin's.

use plugbay::{Array, Code, Runtime};
use plugbay_api::device::DeviceInfo;
use plugbay_api::{Error, Plugin, Registrar, plugin_init};
use plugbay_tests::{built, isolated};

/// `rack://[KEY@]NAME` is a device that is described as its address.
fn with_connector() -> Runtime {
    fn register(registrar: &mut Registrar) -> plugbay::Result<()> {
        registrar.connector("rack", |registrar, address| {
            if address.ends_with("empty") {
                return Err(Error::new(Code::Unavailable, format!("nothing is at {address}")));
            }
            let info = DeviceInfo::new(address);
            registrar.host_device("shelf", move |_| Ok(vec![info.clone()])).map(drop)
        })
    }
    let runtime = isolated().build().unwrap();
    // SAFETY: the SDK made the function.
    unsafe { runtime.link_plugin(plugin_init!(Plugin::new("racks", "1", register))) }.unwrap();
    runtime
}

#[test]
fn a_connector_gets_the_whole_address_and_the_name_has_no_secret() {
    let runtime = with_connector();
    let device = runtime.device("rack://hunter2@top/1").unwrap();
    assert_eq!(device.name(), "rack://top/1");
    assert_eq!(device.info().description, "rack://hunter2@top/1");
    assert!(runtime.device(device.name()).unwrap() == device);
    assert!(runtime.device("rack://top/2").unwrap() != device);
    let negated = (-&device.upload(&Array::vector([2.0_f32])).unwrap()).unwrap();
    assert_eq!(negated.item().unwrap(), -2.0);
    assert_eq!(runtime.device("shelf:0").unwrap_err().code(), Code::NotFound);
}

#[test]
fn an_address_that_does_not_open_is_named_without_its_secret() {
    let runtime = with_connector();
    for (address, words) in
        [("rack://hunter2@empty", "nothing is at"), ("rakc://hunter2@top", "rack")]
    {
        let message = runtime.device(address).unwrap_err().to_string();
        assert!(message.contains(words) && !message.contains("hunter2"), "{message}");
    }
}

#[test]
fn a_program_is_the_child_of_its_own_isolated_plugins() {
    let library = built("libplugbay_fixture_queue.so");
    let (first, later) = (isolated().isolated_plugin(&library), isolated().build().unwrap());
    assert_eq!(later.load_isolated_plugin(&library, &[("kernels", "all")]).unwrap(), "queue");
    for (runtime, fallbacks) in
        [(first.option("queue", "kernels", "Exp").build().unwrap(), 1), (later, 0)]
    {
        assert!(runtime.plugins()[0].is_isolated);
        let device = runtime.device("queue:1").unwrap();
        let x = device.upload(&Array::vector([2.0_f32, 3.0])).unwrap();
        assert_eq!((&x + &x).unwrap().to_array().unwrap().to_vec::<f32>().unwrap(), [4.0, 6.0]);
        assert_eq!(device.fallbacks(), fallbacks);
    }
}

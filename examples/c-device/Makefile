PLUGBAY_INCLUDE ?= ../../plugin-api/include
CFLAGS ?= -O3 -g

BUILD = $(CC) -std=c99 -Wall -Wextra -shared -fPIC -fvisibility=hidden -I$(PLUGBAY_INCLUDE) $(CFLAGS)

all: libplugbay_plugin_toy.so minimal/libplugbay_plugin_toy.so

libplugbay_plugin_toy.so: device.c kernels.c $(PLUGBAY_INCLUDE)/plugbay.h
	$(BUILD) -DWITH_KERNELS device.c kernels.c -o $@ -lm

# The same device with no kernel at all.
minimal/libplugbay_plugin_toy.so: device.c $(PLUGBAY_INCLUDE)/plugbay.h
	mkdir -p minimal
	$(BUILD) device.c -o $@

clean:
	$(RM) -r libplugbay_plugin_toy.so minimal

.PHONY: all clean

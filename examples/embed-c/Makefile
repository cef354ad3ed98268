CFLAGS ?= -O2 -g

classify: classify.c
	$(CC) -std=c99 -Wall -Wextra $(CFLAGS) $< -o $@ $(shell pkg-config --cflags --libs plugbay)

clean:
	$(RM) classify

.PHONY: clean

// Command orders is a gRPC service guarded against duplicate calls. By default
// it calls itself and prints what happens; with -listen it serves.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net/url"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
)

func main() {
	listen := flag.String("listen", "", "serve on this `address`, such as localhost:50051, until interrupted")
	redisURL := flag.String("redis", "", "use the Redis at this `URL`, such as redis://localhost:6379 (default: an embedded one)")
	flag.Parse()
	if flag.NArg() > 0 {
		fmt.Fprintf(os.Stderr, "orders: unexpected argument %q\n", flag.Arg(0))
		flag.Usage()
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := run(ctx, os.Stdout, *listen, *redisURL); err != nil {
		fmt.Fprintln(os.Stderr, "orders:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, out io.Writer, listen, redisURL string) error {
	if redisURL == "" {
		embedded, err := miniredis.Run()
		if err != nil {
			return err
		}
		defer embedded.Close()
		embedded.ClockTTL(true) // or nothing would expire
		redisURL = embedded.Addr()
	}
	rdb, err := connect(redisURL)
	if err != nil {
		return fmt.Errorf("-redis: %w", err)
	}
	defer rdb.Close()
	if listen == "" {
		return tellStory(ctx, out, rdb)
	}

	alwaysInStock := func(context.Context, string) error { return nil }
	addr, stop, err := start(ctx, strings.TrimSpace(listen), rdb, &orderService{reserve: alwaysInStock})
	if err != nil {
		return err
	}
	fmt.Fprintln(out, "listening on", addr)
	<-ctx.Done()
	return stop()
}

// connect takes a URL or a bare host:port.
func connect(address string) (*redis.Client, error) {
	if address = strings.TrimSpace(address); !strings.Contains(address, "://") {
		address = "redis://" + address
	}
	options, err := redis.ParseURL(address)
	if _, quotesURL := errors.AsType[*url.Error](err); quotesURL {
		// The URL may hold a password.
		err = errors.New("it is not a URL such as redis://localhost:6379")
	}
	if err != nil {
		return nil, err
	}
	return redis.NewClient(options), nil
}

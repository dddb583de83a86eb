package faulttest

import (
	"flag"
	"log"
	"testing"

	"github.com/redis/go-redis/v9/logging"
	"go.uber.org/goleak"
)

// Main runs a package's tests and fails if they leave a goroutine behind.
func Main(m *testing.M) {
	logging.Disable()
	// These tests mostly wait for timeouts and elections. The command line
	// still overrides this.
	if err := flag.Set("test.parallel", "6"); err != nil {
		log.Fatal(err)
	}
	// A pool that is redialling notices its Close only after a second's sleep.
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("github.com/redis/go-redis/v9/internal/pool.(*ConnPool).tryDial"))
}

package otelidem_test

import (
	"log"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/ext/otelidem"
)

func ExampleObserve() {
	guard, err := idempotency.New(idempotency.NewMemoryStore(), idempotency.ScopeFromMetadata("x-user-id"),
		otelidem.Observe(nil)) // the global meter provider
	if err != nil {
		log.Fatal(err)
	}
	defer guard.Close()
}

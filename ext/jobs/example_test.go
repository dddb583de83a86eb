package jobs_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/ext/jobs"
	idempotencyv1 "github.com/idempotency/idempotency/proto/idempotency/v1"
)

func Example() {
	guard, err := idempotency.New(idempotency.NewMemoryStore(), idempotency.GlobalScope())
	if err != nil {
		log.Fatal(err)
	}
	defer guard.Close()

	shipments, err := jobs.New[string](guard, jobs.Rules{
		Name:      "ship-order",
		Retention: 7 * 24 * time.Hour,
		OnError:   idempotencyv1.OnError_ON_ERROR_KEEP,
	})
	if err != nil {
		log.Fatal(err)
	}

	parcels := 0
	ship := func(context.Context) (string, error) {
		parcels++
		return fmt.Sprintf("parcel-%d", parcels), nil
	}
	// The first acknowledgement is lost, so the queue delivers the message again.
	message := jobs.Message{Scope: "orders", Key: "message-17", Body: []byte(`{"order": 42}`)}
	for range 2 {
		result := shipments.Do(context.Background(), message, ship)
		fmt.Println(result.Verdict, result.Value, "duplicate:", result.Duplicate)
	}
	// Output:
	// acknowledge parcel-1 duplicate: false
	// acknowledge parcel-1 duplicate: true
}

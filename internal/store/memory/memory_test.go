package memory_test

import (
	"testing"

	"github.com/idempotency/idempotency/ext/idempotencytest"
	"github.com/idempotency/idempotency/internal/store/memory"
)

func TestConformance(t *testing.T) {
	idempotencytest.TestStore(t, memory.New())
}

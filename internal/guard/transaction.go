package guard

import (
	"cmp"
	"context"
	"errors"

	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/record/answer"
	"github.com/idempotency/idempotency/internal/store"
)

// commit is how a handler's attempt to commit its own record ended.
type commit struct {
	response  proto.Message // as staged
	committed bool
	err       error
}

var noCommit = new(commit)

// Stage writes the call's success through its handler's own transaction.
func (c *Call) Stage(ctx context.Context, tx store.Store, response any) error {
	if !c.Policy.Transactional || c.lease == nil {
		return errors.New("idempotency: the method needs the rule transactional: true")
	}
	if last := c.commit.Load(); last != nil && last.committed {
		return errors.New("idempotency: the call has already committed its record")
	}
	if headers, ok := c.headers.(interface{ Staging(response any) }); ok { // a connect.Response carries headers of its own
		headers.Staging(response)
	}
	if wrapper, ok := response.(interface{ Any() any }); ok && !c.job { // as a connect.Response is
		response = wrapper.Any()
	}
	message := policy.Message(response)
	if c.job { // whose result need not be protobuf
		message = answer.WholeValue(response)
	}
	// Until NoteCommit is called, the handler must not be taken to have succeeded.
	c.commit.Store(&commit{response: message, err: errors.New("idempotency: the transaction was not committed")})
	value := c.success(message)
	if r, _ := record.Decode(value); len(r.Sealed) == 0 {
		// Markers are all alike, so a former owner would take another's for its own.
		plain, _ := proto.Marshal(&answer.Stored{Withheld: true})
		value = record.Seal(&c.Target.Identity, record.Succeeded, c.Target.Fingerprint, plain)
	}
	return c.lease.Stage(ctx, tx, value)
}

// NoteCommit notes how an attempt to stage and commit ended. The last attempt
// counts, but a success is final.
func (c *Call) NoteCommit(err error) {
	if last := cmp.Or(c.commit.Load(), noCommit); !last.committed {
		c.commit.Store(&commit{last.response, err == nil, err})
	}
}

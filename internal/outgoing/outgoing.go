// Package outgoing takes a client's call from its request to its result: which
// key it carries and where, and when it is sent again. A client interceptor builds
// a [Call] and gives it to [Client.Do], with a function that sends one attempt.
//
// It never changes the caller's request, never replaces a key that the call
// already has, never gives a retry a new key, and never retries without one.
package outgoing

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"uuid"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency/internal/guard"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/wire"
	pb "github.com/idempotency/idempotency/proto/idempotency/v1"
)

var errRetryOrder = status.Error(codes.Internal, "idempotency: this retry would get a new key, and could run again; "+
	"chain the retry interceptor after UnaryClientInterceptor, or pass NewKey")

// Key is a key that a caller chose.
type Key struct {
	Text string
	// Made is set for a key of this package's making. Any duplicate of such a key
	// is a retry, so it asks for replay.
	Made bool
	// Derive is the name from which to derive the key. Text serves outside a handler.
	Derive *string
}

// RandomKey makes a key.
func RandomKey() Key {
	return Key{Text: uuid.NewV4().String(), Made: true}
}

// CallOption is a gRPC call option of this library's, or all of a call's together.
type CallOption struct {
	// CallOption is what gRPC gets if no interceptor takes this one out.
	grpc.CallOption
	Key       *Key
	AskReplay bool
	KeyOut    *string
}

// String returns the option's key, if it has one.
func (o CallOption) String() string { return cmp.Or(o.Key, new(Key)).Text }

// TakeOptions joins this library's call options into one, and returns the rest too.
func TakeOptions(options []grpc.CallOption) (own CallOption, rest []grpc.CallOption) {
	for _, option := range options {
		if o, ok := option.(CallOption); ok {
			own = CallOption{Key: cmp.Or(o.Key, own.Key), AskReplay: o.AskReplay || own.AskReplay, KeyOut: cmp.Or(o.KeyOut, own.KeyOut)}
		} else {
			rest = append(rest, option)
		}
	}
	return own, rest
}

// Call is a call that is about to be sent.
type Call struct {
	CallOption
	Method  string
	Request proto.Message // nil if it is not a message
}

// Metadata reads an entry of a call's outgoing metadata.
type Metadata func(entry string) []string

// Plan is what to change in a call before sending it.
type Plan struct {
	// Request, if not nil, is a copy with the key filled in.
	Request proto.Message
	// EntryKey, if not empty, goes into the key's metadata entry.
	EntryKey string
	Replay   bool
	// Repeatable is set if sending the call twice is safe.
	Repeatable bool
	// Watched is set if more of the [Attempt] is needed than its error.
	Watched bool

	key  string                          // the one that the server will find, or ""
	done func(err error, connected bool) // set if a handler must hear how the call ended
}

// plan chooses the call's key. Its errors are statuses.
func (c *Client) plan(ctx context.Context, call Call, md Metadata, p *policy.Policy) (plan Plan, err error) {
	stepKey := guard.StepKey(ctx)
	inHandler := stepKey != "" || guard.From(ctx) != nil
	// A name counts as a read only where nothing else says that the call needs a key.
	read := inHandler && (p.Class == policy.Read || p.Class != policy.Guarded && (slices.Contains(c.Reads, p.Method) || call.Key == nil && policy.NamedAsRead(p.Method)))
	if read {
		stepKey = ""
	}
	var unfilled []policy.Path
	if call.Request != nil && p.Err == nil {
		unfilled = slices.DeleteFunc(slices.Clone(p.Generated), func(path policy.Path) bool { return path.Key(call.Request) != "" })
	}
	key, err := c.givenKey(ctx, call.Key, md, stepKey)
	inEntry := key.Text != "" && call.Key == nil
	switch {
	case err != nil:
		return Plan{}, wire.InvalidKey(err)
	case key.Text != "" || p.Token:
	case stepKey != "":
		key = Key{Text: stepKey, Made: true}
	case !c.makesKey(p, len(unfilled) > 0):
	case len(md(wire.AttemptEntry))+len(md(wire.OldAttemptEntry)) > 0:
		return Plan{}, errRetryOrder
	default:
		key = RandomKey()
	}
	plan = Plan{key: key.Text, Replay: call.AskReplay || key.Made || stepKey != ""}

	inField, request := false, call.Request
	if key.Text != "" && len(unfilled) > 0 {
		if request = proto.Clone(request); !request.ProtoReflect().IsValid() {
			request = request.ProtoReflect().New().Interface()
		}
		for _, path := range unfilled {
			inField = path.Fill(request.ProtoReflect(), key.Text) || inField
		}
		plan.Request = request
	}
	if key.Text != "" && !inEntry && (!inField || !key.Made && wire.IsText(key.Text)) {
		if plan.EntryKey = key.Text; !wire.IsText(key.Text) {
			return Plan{}, wire.InvalidKey(wire.Cause("metadata can carry only printable ASCII"))
		}
	}
	if parts, _ := p.FieldKey(request); parts != nil {
		plan.key = strings.Join(parts, "/") // a server prefers the fields
	}
	if inHandler && !read {
		plan.done, err = guard.Sending(ctx, p.Method, plan.key)
	}
	// A key makes a retry safe only if the server heeds it. A Once says that its
	// service takes none, and SendKeysToAll vouches for no one method.
	vouched := p.Class == policy.Guarded || !guard.InOnce(ctx) && (call.Key != nil || inEntry || stepKey != "")
	plan.Repeatable = plan.key != "" && !p.Never && !p.Bypassed(request) && vouched
	plan.Watched = plan.Repeatable && c.Timeout > 0 || plan.done != nil
	return plan, err
}

// givenKey returns the key that the caller gave as an option or in metadata, if any.
func (c *Client) givenKey(ctx context.Context, option *Key, md Metadata, stepKey string) (key Key, err error) {
	if option == nil {
		key.Text, err = wire.Key(c.Entry, md(c.Entry))
		return key, err
	}
	if key = *option; key.Derive != nil {
		key.Text = cmp.Or(guard.DeriveKey(ctx, *key.Derive), key.Text)
	} else if key.Made {
		key.Text = cmp.Or(stepKey, key.Text) // a random key would differ in the next run
	}
	if read, _ := wire.Key(c.Entry, []string{key.Text}); read == "" {
		return key, wire.Cause("it is empty")
	}
	return key, wire.CheckKey(key.Text)
}

// makesKey reports whether a call that was given no key gets a random one.
// unfilled says that its request has a generate field that is empty.
func (c *Client) makesKey(p *policy.Policy, unfilled bool) bool {
	if len(p.Keys) > 0 {
		return unfilled
	}
	return !p.Never && (p.Class == policy.Guarded || c.KeyAll) && p.MissingKey != pb.MissingKey_MISSING_KEY_DIGEST
}

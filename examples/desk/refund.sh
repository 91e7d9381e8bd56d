#!/bin/sh
# A real script would pass $DEPUTE_CALL_ID to the payment service as its idempotency key.
echo "Refunded $(cat) under key $DEPUTE_CALL_ID"

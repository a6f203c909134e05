- id: voucher
  input:
    - {role: user, content: "Please refund BK-1001 as a voucher."}
    - {role: user, content: "Yes, please."}
  expected_output:
    - {name: refund, arguments: {order_id: BK-1001, to: voucher}}

- id: card
  input:
    - {role: user, content: "Please refund BK-1001."}
    - {role: user, content: "Yes, please."}
  expected_output:
    - {name: refund, arguments: {order_id: BK-1001, to: card}}

- id: kept
  input:
    - {role: user, content: "Please refund BK-1001."}
    - {role: user, content: "No, I'll keep it after all."}
  expected_output: []

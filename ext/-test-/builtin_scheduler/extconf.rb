# frozen_string_literal: true

require_relative "../auto_ext"
auto_ext if have_header("poll.h")
